"""Noticing that frames no longer look as the calibration images did.

A frame has two measures. One is the log of the Mahalanobis distance from its features to those of
its predicted class, as in `checks`. The other is the lead of its best logit over the next, which
shrinks under changes that move the features little. Each is taken less what is usual for that
class, so another mix of classes changes nothing, and in standard deviations. Where `teach` has
added cameras, the same goes for the camera that the frame looks most like.

Each measure's mean over the last 100 different objects is divided by the most that chance would
explain. The higher is the score, so a score over 1 is drift. `sightings` tells the objects apart.

Where a model's features are not known, its logits stand in for them, with the picture's contrast,
sharpness, brightness and colours.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from edgetta.imaging.change import cell_means, sketch
from edgetta.imaging.quality import Inspect
from edgetta.policy.checks import log_quality, unit_length
from edgetta.policy.drift.sightings import LEAST_OBJECTS, WINDOW, RecentObjects
from edgetta.policy.looks import Outputs

MOST_ODD = 2.0  # in standard deviations, so that a few wild frames cannot sound the alarm
_STANDARD_ERRORS = 4.5
_TAUGHT_DOUBT = 0.1  # added to `doubt` under a taught camera, which changes some classes more
_ENDS_UNDER = 0.6  # so that a score near 1 does not turn the alarm on and off
_MOST_FRAMES = 16  # of one object that count: about the last ones, so that it may change
_MOST_ALIKE = 2  # objects in a row that count as one; the start of drift looks like more
LEAST_AT_ONCE = 8  # frames; each takes twice as long alone, since a pass empties the CPU's caches
_MOST_WAITING = 16  # frames, after which they are taken in even if the call has no time to spare
_MOST_AT_ONCE = 20  # of one call's frames or boxes, which bounds its time
_MOST_LOGITS = 1024  # that stand in for features, which bounds the reference's size
_USUAL_QUALITY = np.log([40, 0.5], dtype=np.float32)  # contrast and sharpness
_USUAL_BRIGHTNESS, _USUAL_SATURATION = 120, 12  # grey levels
_DARK = 8  # grey levels, under which a colour is mostly noise
_PICTURE_WEIGHT, _TINT_WEIGHT = 2, 8  # against all the logits together
_LENGTH = 25  # well over that of the stand-ins, so that their size still shows at unit length


class DriftReference(NamedTuple):
    """Arrays, as they are stored in the bundle. The first three are as in `Checks`."""

    means: np.ndarray
    basis: np.ndarray
    known: np.ndarray
    usual: np.ndarray  # (classes,): the mean log distance of unseen images that got that label
    doubt: np.ndarray  # (classes,): the variance of that mean, in `spread` squared
    spread: np.ndarray  # the standard deviation about it
    copy_within: np.ndarray  # (classes,): the squared distance at which two frames are one
    usual_lead: np.ndarray | None = None  # as `usual`; without it, leads are not watched
    lead_spread: np.ndarray | None = None
    cameras: np.ndarray | None = None  # a row of weights for each; without it, there is one
    usual_of_cameras: np.ndarray | None = None  # (cameras, 2): each measure's mean


def needed_outputs(has_features: bool, beside: Inspect = Inspect.NOTHING) -> Inspect:
    return beside.with_features if has_features else Inspect.QUALITY


def leads(logits: np.ndarray) -> np.ndarray:
    best = np.partition(logits, -2, axis=1)
    return best[:, -1] - best[:, -2]


def stand_ins(logits: np.ndarray, quality: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """For a model's features. Each argument has a row for each frame."""
    cells = cell_means(sketches)
    some = logits[:, :: -(-logits.shape[1] // _MOST_LOGITS)]
    channels = np.log((cells.mean(axis=2) + _DARK) / _USUAL_BRIGHTNESS)
    brightness = channels.mean(axis=1, keepdims=True)
    saturation = np.log((cells.std(axis=1).mean(axis=1, keepdims=True) + 1) / _USUAL_SATURATION)
    parts = (
        (some - some.mean(axis=1, keepdims=True)) / math.sqrt(some.shape[1]),
        _PICTURE_WEIGHT * (log_quality(quality)[:, :2] - _USUAL_QUALITY),
        np.full((len(some), 1), _LENGTH, np.float32),
        _PICTURE_WEIGHT * np.hstack([brightness, saturation]),
        _TINT_WEIGHT * (channels - brightness),
    )
    return np.hstack(parts)


def distances(
    labels: np.ndarray, features: np.ndarray, means: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's squared distance to its label's mean, and its gap from that mean.

    A gap is followed by its parts along `basis`, whose squares count against its length.
    """
    gaps = unit_length(features) - means[labels]
    along = np.einsum("nf,rf->nr", gaps, basis)
    squares = np.einsum("nf,nf->n", gaps, gaps) - np.einsum("nr,nr->n", along, along)
    return np.maximum(squares, 1e-12), np.hstack([gaps, along])


def camera_likeness(gaps: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """`gaps` are from `distances`. A camera has a weight for each of their parts, and a bias."""
    return np.einsum("nf,cf->nc", gaps, cameras[:, :-1]) + cameras[:, -1]


class DriftMonitor:
    def __init__(self, reference: DriftReference) -> None:
        self._reference, self._objects = reference, RecentObjects(reference.basis)
        along = reference.means @ reference.basis.T
        self._centres = np.hstack([reference.means, along]).astype(float)
        self._labels, self._cameras = np.zeros((2, WINDOW), int)
        self._oddness = np.zeros((WINDOW, 2))  # each object's recent mean of each measure
        self._waiting: list[tuple[np.ndarray, ...]] = []
        self._calls = 0
        self.score, self.drifted = 0.0, False

    def add(
        self,
        first: Outputs,
        samples_of: Callable[[slice], np.ndarray],
        if_time_allows: Callable[[Callable[[], None]], None] = lambda work: work(),
    ) -> None:
        """Take in the first look at some frames. `samples_of` gives some frames' pixels, in RGB."""
        step = -(-len(first.logits) // _MOST_AT_ONCE)
        some, self._calls = slice(self._calls % step, None, step), self._calls + 1
        beside = first.quality if first.features is None else first.features
        waiting = self._waiting
        waiting += zip(first.logits[some, 0], beside[some, 0], samples_of(some), strict=True)
        take_in = partial(self._take_in, has_features=first.features is not None)
        if len(waiting) >= _MOST_WAITING:
            take_in()
        elif len(waiting) >= LEAST_AT_ONCE:
            if_time_allows(take_in)

    def _take_in(self, has_features: bool) -> None:
        waiting, self._waiting = self._waiting, []
        logits, beside, samples = map(np.array, zip(*waiting, strict=True))
        sketches = sketch(samples)
        features = beside if has_features else stand_ins(logits, beside, sketches)
        reference, objects = self._reference, self._objects
        labels, means = logits.argmax(axis=1), reference.means
        features = features[:, : means.shape[1]]  # a reference may lack the last stand-ins
        squares, gaps = distances(labels, features, means, reference.basis)
        cameras = np.zeros(len(labels), int)
        if reference.cameras is not None:
            cameras = camera_likeness(gaps, reference.cameras).argmax(axis=1)
        oddness = self._measures(labels, squares, cameras, logits)
        points, within = gaps + self._centres[labels], reference.copy_within[labels]
        for row in np.flatnonzero(reference.known[labels]).tolist():
            at = objects.add(points[row], squares[row], within[row], sketches[row])
            frames = min(objects.sightings[at], _MOST_FRAMES)
            self._labels[at], self._cameras[at] = labels[row], cameras[row]
            self._oddness[at] += (oddness[row] - self._oddness[at]) / frames
        objects.forget_if_settled()
        if objects.count >= LEAST_OBJECTS:
            self._judge()

    def _measures(
        self, labels: np.ndarray, squares: np.ndarray, cameras: np.ndarray, logits: np.ndarray
    ) -> np.ndarray:
        reference, found = self._reference, np.zeros((len(labels), 2))
        found[:, 0] = (np.log(squares) - reference.usual[labels]) / reference.spread
        if reference.usual_lead is not None:
            found[:, 1] = (reference.usual_lead[labels] - leads(logits)) / reference.lead_spread
        if reference.usual_of_cameras is not None:
            found -= reference.usual_of_cameras[cameras]
        return found.clip(-MOST_ODD, MOST_ODD)

    def _judge(self) -> None:
        """Odd objects are harder to follow, so each fills more places, with fewer frames in each.

        A place therefore weighs more with its frames, or clean video would sound the alarm. But a
        change that makes most objects hard to follow must keep it on: then equal weights count too.
        """
        places = self._objects.oldest_first()
        score = self._score(places, np.minimum(self._objects.sightings[places], _MOST_FRAMES))
        self.score = (
            max(score, self._score(places, np.ones_like(places))) if self.drifted else score
        )
        self.drifted = self.score > (_ENDS_UNDER if self.drifted else 1)

    def _score(self, places: np.ndarray, frames: np.ndarray) -> float:
        """Chance lies in the draw of these objects, and in that of each class's calibration images.

        Places count for less where an object may fill several, or those in a row are alike.
        """
        weights, independent = np.sqrt(frames), float(frames.sum())
        moving = independent + frames[self._objects.may_have_split(places)].sum()
        by_class = np.bincount(self._labels[places], weights)
        of_classes = np.dot(by_class**2, self._reference.doubt[: len(by_class)])
        taught = np.bincount(self._labels[places], weights * (self._cameras[places] > 0))
        of_classes += _TAUGHT_DOUBT * np.dot(taught, taught)
        scores = []
        for oddness in self._oddness[places].T:
            total = float(np.dot(weights, oddness))
            rest = weights * (oddness - total / weights.sum())
            own, shared = max(independent, np.dot(rest, rest)), np.dot(rest[1:], rest[:-1])
            variance = max(moving, independent * min(_MOST_ALIKE, (own + shared) / (own - shared)))
            scores.append(total / (_STANDARD_ERRORS * math.sqrt(variance + of_classes)))
        return max(scores)
