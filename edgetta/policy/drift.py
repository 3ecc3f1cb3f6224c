"""Noticing that frames no longer look as the calibration images did.

Each frame's features are compared with those of its own predicted class, so another mix of classes
changes nothing. The measure is the log of the Mahalanobis distance, as in `checks`, less what is
usual for that class, in standard deviations. Its mean over the last 100 different frames is divided
by the most that chance would explain. So a score over 1 is drift.

A frame that is nearly a copy of one among those 100 takes its place, and the two count once. So
does one odd object, however long it stays in view. Fog or glare can make all objects alike to a
model, so odd frames are copies only if their pixels agree too.

Where a model's features are not known, its logits stand in for them, with the picture's contrast
and sharpness: dim light or fog only makes logits smaller, which is no sign of anything odd.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edgetta.imaging.change import difference, sketch
from edgetta.imaging.quality import Inspect
from edgetta.policy.checks import log_quality, unit_length
from edgetta.policy.looks import Outputs

WINDOW = 100
MOST_ODD = 2.0  # in standard deviations, so that a few wild frames cannot sound the alarm
_LEAST_FRAMES = 20
_STANDARD_ERRORS = 4.5
_ENDS_UNDER = 0.6  # so that a score near 1 does not turn the alarm on and off
# A frame that is odd in much the same way as a recent one is its object, moving. But a change of
# light makes all frames odd in one way, so only a few are taken for one.
_FOLLOWS, _MOST_FOLLOWED = 0.5, 10
_OTHER_PLACES = 5  # in the window, that an object fills as it moves through the view
_RECENT = 40  # frames or boxes ago, where objects take turns; otherwise only the last is recent
_ODD = 1.0  # standard deviations, from which a frame's pixels are looked at
_SAME_PIXELS, _FOLLOWING_PIXELS = 0.4, 0.9  # as `imaging.change` measures them
_TELL_APART = 32  # fewer numbers than this often match by chance, so pixels are always looked at
_MOST_AT_ONCE = 20  # of one call's frames or boxes, which bounds its time
_MOST_LOGITS = 1024  # that stand in for features, which bounds the reference's size
_USUAL_QUALITY = np.log([40, 0.5], dtype=np.float32)  # contrast and sharpness
_QUALITY_WEIGHT = 2  # against all the logits together
_LENGTH = 25  # well over that of the two, so that their size still shows at unit length


class DriftReference(NamedTuple):
    """Arrays, as they are stored in the bundle. The first three are as in `Checks`."""

    means: np.ndarray
    basis: np.ndarray
    known: np.ndarray
    usual: np.ndarray  # (classes,): the mean log distance of unseen images that got that label
    doubt: np.ndarray  # (classes,): the variance of that mean, in `spread` squared
    spread: np.ndarray  # the standard deviation about it
    copy_within: np.ndarray  # (classes,): the squared distance at which two frames are one


def needed_outputs(has_features: bool, beside: Inspect = Inspect.NOTHING) -> Inspect:
    return beside.with_features if has_features else Inspect.QUALITY


def watched(first: Outputs) -> tuple[np.ndarray, np.ndarray]:
    """The label and the features of each frame's first look, which `needed_outputs` gave."""
    logits = first.logits[:, 0]
    if first.features is not None:
        return logits.argmax(axis=1), first.features[:, 0]
    some = logits[:, :: -(-logits.shape[1] // _MOST_LOGITS)]
    stand_ins = (
        (some - some.mean(axis=1, keepdims=True)) / math.sqrt(some.shape[1]),
        _QUALITY_WEIGHT * (log_quality(first.quality[:, 0])[:, :2] - _USUAL_QUALITY),
        np.full((len(some), 1), _LENGTH, np.float32),
    )
    return logits.argmax(axis=1), np.hstack(stand_ins)


def distances(
    labels: np.ndarray, features: np.ndarray, means: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log of each frame's squared distance to its label's mean, and its gap from that.

    A gap is followed by its parts along `basis`, whose squares count against its length.
    """
    gaps = unit_length(features) - means[labels]
    along = np.einsum("nf,rf->nr", gaps, basis)
    squares = np.einsum("nf,nf->n", gaps, gaps) - np.einsum("nr,nr->n", along, along)
    return np.log(np.maximum(squares, 1e-12)), np.hstack([gaps, along])


class DriftMonitor:
    def __init__(self, reference: DriftReference) -> None:
        self._reference = reference
        rank, width = reference.basis.shape
        self._pixels_from = _ODD if width >= _TELL_APART else -math.inf
        self._signs = np.repeat(np.array([1, -1], np.float32), [width, rank])
        self._gaps = np.zeros((WINDOW, width + rank), np.float32)
        self._labels = np.full(WINDOW, -1)
        self._squares, self._oddness = np.zeros((2, WINDOW))
        self._sketches: list[np.ndarray | None] = [None] * WINDOW
        self._sightings = np.zeros(WINDOW)
        self._last_seen = np.zeros(WINDOW, int)  # as `_seen` was then
        self._count = self._calls = self._latest = self._seen = 0
        self.score, self.drifted = 0.0, False

    def add(
        self, first: Outputs, samples_of: Callable[[int], np.ndarray], take_turns: bool = False
    ) -> None:
        """Take in the first look at some frames. `samples_of` gives one's pixels, in RGB.

        `take_turns` says that several objects may be in view, so that one's frames are not in a
        row. It slows the alarm where parts look alike, since they are then taken for one.
        """
        reference, before = self._reference, self._count
        labels, features = watched(first)
        step = -(-len(labels) // _MOST_AT_ONCE)
        some, self._calls = slice(self._calls % step, None, step), self._calls + 1
        labels, rows = labels[some], range(len(labels))[some]
        logs, gaps = distances(labels, features[some], reference.means, reference.basis)
        for row, label, log, gap in zip(rows, labels.tolist(), logs.tolist(), gaps, strict=True):
            if reference.known[label]:
                oddness = float((log - reference.usual[label]) / reference.spread)
                pixels = sketch(samples_of(row)) if oddness > self._pixels_from else None
                since = self._seen - (_RECENT if take_turns else 1)
                at = self._latest = self._place_for(label, math.exp(log), gap, pixels, since)
                self._gaps[at], self._labels[at], self._squares[at] = gap, label, math.exp(log)
                self._seen += 1
                self._sketches[at], self._last_seen[at] = pixels, self._seen
                self._sightings[at] += 1
                change = min(max(oddness, -MOST_ODD), MOST_ODD) - self._oddness[at]
                self._oddness[at] += change / self._sightings[at]
        if self._count > before and self._count >= _LEAST_FRAMES:
            self._judge(min(self._count, WINDOW), take_turns)

    def _place_for(
        self, label: int, square: float, gap: np.ndarray, pixels: np.ndarray | None, since: int
    ) -> int:
        """That of an earlier sighting of the same object, or else the oldest."""

        def agrees(at: int, within: float) -> bool:
            earlier = self._sketches[at]
            return pixels is None or earlier is None or difference(earlier, pixels)[0] < within

        shared = np.einsum("kf,f->k", self._gaps, gap * self._signs)
        unrelated = self._squares + square
        apart = np.where(self._labels == label, unrelated - 2 * shared, np.inf)
        unlike = np.where(self._last_seen > since, apart / unrelated, np.inf)
        recent = self._latest if unlike[self._latest] < _FOLLOWS else int(unlike.argmin())
        for at in int(apart.argmin()), recent:
            if apart[at] < self._reference.copy_within[label] and agrees(at, _SAME_PIXELS):
                return at
        has_pixels = pixels is not None and self._sketches[recent] is not None
        if (
            unlike[recent] < _FOLLOWS
            and self._sightings[recent] < _MOST_FOLLOWED
            and (has_pixels or recent == self._latest)
            and agrees(recent, _FOLLOWING_PIXELS)
        ):
            return recent
        at, self._count = self._count % WINDOW, self._count + 1
        self._sightings[at] = 0
        return at

    def _judge(self, count: int, take_turns: bool) -> None:
        """Chance lies in the draw of these frames, and in that of each class's calibration images.

        Frames that follow one another are often alike, as of one object, and then count for less.
        Where objects take turns, that shows among the frames of one label. At the start there are
        too few to show it, so any object that was seen again is taken to hold other places too.
        """
        places = np.arange(self._count - count, self._count) % WINDOW  # the oldest first
        labels, oddness = self._labels[places], self._oddness[places]
        counts, left = np.bincount(labels), oddness - oddness.sum() / count
        orders = [left, left[labels.argsort(kind="stable")]] if take_turns else [left]
        own = max(count, np.dot(left, left))
        shared = max(0, *(np.dot(each[1:], each[:-1]) for each in orders))
        assumed = _OTHER_PLACES * np.count_nonzero(self._sightings > 1) * (1 - count / WINDOW)
        variance = max(count * (own + shared) / (own - shared), count + assumed)
        variance += np.dot(counts**2, self._reference.doubt[: len(counts)])
        self.score = float(self._oddness.sum()) / (_STANDARD_ERRORS * math.sqrt(variance))
        self.drifted = self.score > (_ENDS_UNDER if self.drifted else 1)
