"""Noticing that frames no longer look as the calibration images did.

A frame has three measures:

- the log of the Mahalanobis distance from its features to its predicted class's, as in `checks`;
- the lead of its best logit over the others, which shrinks even where the features move little;
- how far its contrast and sharpness lie from that class's.

Each is taken less what is usual for that class, so another mix of classes changes nothing, and in
standard deviations. Where `teach` has added cameras, the same goes for the camera that the frame
looks most like.

Each measure's mean over the last 100 different objects is divided by the most that chance would
explain. `shift` gives a fourth such figure, for the direction in which they lie, and `part` a
fifth, for a change to only some of them. That one must be `lasting`, and so must a smaller loss of
lead. The highest is the score, so a score over 1 is drift. `sightings` tells the objects apart.
"""

import math
from collections.abc import Callable

import numpy as np

from edgetta.imaging.change import sketch
from edgetta.policy.drift.lasting import Lasting
from edgetta.policy.drift.part import part_score
from edgetta.policy.drift.reference import (
    DriftReference,
    distances,
    leads,
    likeliest_cameras,
    quality_excess,
    quality_gaps,
)
from edgetta.policy.drift.shift import SharedShift
from edgetta.policy.drift.sightings import LEAST_OBJECTS, WINDOW, RecentObjects
from edgetta.policy.drift.stand_ins import stand_ins
from edgetta.policy.looks import Outputs

_MOST_ODD = 2.0  # in standard deviations, so that a few wild frames cannot sound the alarm
_STANDARD_ERRORS = 4.5
# The lead's lasting mean is worth several independent windows. And it has less room for the error
# of the calibration, which is drawn once, while each new window is a new chance to err.
_WINDOWS_OF_THE_LEAD, _CALIBRATION_IN_THE_LEAD = 4, 0.5
_TAUGHT_DOUBT = 0.1  # added to `doubt` under a taught camera, which changes some classes more
_ENDS_UNDER = 0.6  # so that a score near 1 does not turn the alarm on and off
_CLEAR_FALL = 5  # a score must fall by this factor to end the alarm sooner than its lasting mean
_MOST_FRAMES = 16  # of one object that count: about the last ones, so that it may change
_MOST_ALIKE = 2  # objects in a row that count as one; the start of drift looks like more
_MANY_ADDED, _FEWEST_OTHERS = 0.25, 8  # a share of the objects, and a count of the rest
_SHIFT_OF_MISSES = 1.5  # the score that a batch of an added class can give by those that it misses
LEAST_AT_ONCE = 8  # frames; each takes twice as long alone, since a pass empties the CPU's caches
_MOST_WAITING = 16  # frames, after which they are taken in even if the call has no time to spare
_MOST_AT_ONCE = 20  # of one call's frames or boxes, which bounds its time


class DriftMonitor:
    def __init__(self, reference: DriftReference, first_added: float = math.inf) -> None:
        """`first_added` is as in the bundle's `Manifest`."""
        self._first_added = first_added
        self._reference, self._objects = reference, RecentObjects(reference.basis)
        self._shift = SharedShift(reference)
        self._part, self._lead, self._level = Lasting(80), Lasting(150), Lasting(80)
        along = reference.means @ reference.basis.T
        self._centres = np.hstack([reference.means, along]).astype(float)
        self._labels, self._cameras = np.zeros((2, WINDOW), int)
        self._oddness = np.zeros((WINDOW, 3))  # each object's recent mean of each measure
        self._waiting: list[tuple[np.ndarray, ...]] = []
        self._calls = 0
        # How odd the recent classes may seem by the error of their usual values. Frames must be
        # able to count for more than that, or fog that makes all one class could never be heard.
        self._class_error = 0.0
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
        outputs = first.logits, first.quality, first.features
        waiting = self._waiting
        waiting += zip(
            samples_of(some), *(each[some, 0] for each in outputs if each is not None), strict=True
        )
        if len(waiting) >= _MOST_WAITING:
            self._take_in()
        elif len(waiting) >= LEAST_AT_ONCE:
            if_time_allows(self._take_in)

    def _take_in(self) -> None:
        waiting, self._waiting = self._waiting, []
        samples, logits, quality, *own = map(np.array, zip(*waiting, strict=True))
        sketches = sketch(samples)
        features = own[0] if own else stand_ins(logits, quality, sketches)
        reference, objects = self._reference, self._objects
        labels, means = logits.argmax(axis=1), reference.means
        features = features[:, : means.shape[1]]  # a reference may lack the last stand-ins
        squares, gaps = distances(labels, features, means, reference.basis)
        pictures = quality_gaps(labels, quality, reference.qualities, reference.quality_spread)
        cameras = likeliest_cameras(gaps, reference.cameras, pictures)
        oddness = self._measures(squares, cameras, logits, quality_excess(pictures))
        points, within = gaps + self._centres[labels], reference.copy_within[labels]
        counted = reference.known[labels] & (quality[:, 0] >= reference.empty_below[labels])
        rows, places, counts = np.flatnonzero(counted), [], []
        for row in rows.tolist():
            at = objects.add(points[row], squares[row], within[row], sketches[row])
            frames = min(objects.sightings[at], _MOST_FRAMES)
            self._labels[at], self._cameras[at] = labels[row], cameras[row]
            self._oddness[at] += (oddness[row] - self._oddness[at]) / frames
            places.append(at)
            counts.append(frames)
        self._shift.add(places, counts, gaps[rows] / np.sqrt(squares[rows, None]))
        if objects.forget_if_settled():
            self._forget_lasting()
        if objects.count >= LEAST_OBJECTS:
            self._judge()

    def _measures(
        self, squares: np.ndarray, cameras: np.ndarray, logits: np.ndarray, excess: np.ndarray
    ) -> np.ndarray:
        reference, labels = self._reference, logits.argmax(axis=1)
        of_distance, of_lead = reference.usual_of_cameras[cameras].T
        measures = (
            (np.log(squares) - reference.usual[labels]) / reference.spread - of_distance,
            (reference.usual_lead[labels] - leads(logits)) / reference.lead_spread - of_lead,
            (excess - reference.usual_excess[labels]) / reference.excess_spread,
        )
        return np.column_stack(measures).clip(-_MOST_ODD, _MOST_ODD + self._class_error)

    def _judge(self) -> None:
        """Odd objects are harder to follow, so each fills more places, with fewer frames in each.

        A place therefore weighs more with its frames, or clean video would sound the alarm. But a
        change that makes most objects hard to follow must keep it on: then equal weights count too.
        """
        places = self._objects.oldest_first()
        frames, equal = self._objects.sightings[places].clip(0, _MOST_FRAMES), np.ones_like(places)
        restless, doubt = self._objects.restless(places), self._doubt(places, equal)
        objects = self._shift.objects(places, restless, self._labels[places], doubt)
        oddness = np.minimum(self._oddness[places], _MOST_ODD).mean(axis=1)
        part = part_score(objects, oddness, frames, float(self._reference.taught_left_over))
        worst, lead, self._class_error = self._of_measures(places, frames)
        scores = [worst, self._shift.score(places, objects, frames)]
        scores.append(self._beside_added(places, frames, restless, doubt))
        if self.drifted:
            scores += self._of_measures(places, equal)[0], self._shift.score(places, objects, equal)
        self.score = self._with_lasting(max(scores), part, lead)
        if self.drifted and self.score <= _ENDS_UNDER:
            self._forget_lasting()
        self.drifted = self.score > (_ENDS_UNDER if self.drifted else 1)

    def _beside_added(
        self, places: np.ndarray, frames: np.ndarray, restless: np.ndarray, doubt: np.ndarray
    ) -> float:
        """The shared shift of the other objects, where many have an added class's label.

        A class that was added from a changed camera's photos can take most of its frames, and they
        are usual for that class. Then only the rest show the change.
        """
        is_other = self._labels[places] < self._first_added
        others = places[is_other]
        if not _FEWEST_OTHERS <= len(others) < (1 - _MANY_ADDED) * len(places):
            return 0.0
        objects = self._shift.objects(others, restless[is_other], self._labels[others], doubt)
        return self._shift.score(others, objects, frames[is_other]) / _SHIFT_OF_MISSES

    def _with_lasting(self, score: float, part: float, lead: float) -> float:
        """The present scores bound the lasting ones, so that the alarm ends soon after a change."""
        count, now = self._objects.count, max(score, part)
        part = min(part, self._part.mean(count, part))
        lead = min(2 * lead, self._lead.mean(count, lead))
        level = self._level.mean(count, now)
        return max(score, part, lead, level if self.drifted and _CLEAR_FALL * now > level else 0)

    def _forget_lasting(self) -> None:
        for each in self._part, self._lead, self._level:
            each.forget()

    def _doubt(self, places: np.ndarray, weights: np.ndarray) -> np.ndarray:
        labels, doubt = self._labels[places], self._reference.doubt
        by_class = np.bincount(labels, weights, len(doubt))
        taught = np.bincount(labels, weights * (self._cameras[places] > 0), len(doubt))
        return doubt + _TAUGHT_DOUBT * (taught / np.maximum(1, by_class)) ** 2

    def _of_measures(self, places: np.ndarray, frames: np.ndarray) -> tuple[float, float, float]:
        """Their highest score, the lead's if it stayed as it is, and these classes' error.

        Chance lies in the draw of these objects, and in that of each class's calibration images.
        Places count for less where an object may fill several, or those in a row are alike.
        """
        weights, independent = np.sqrt(frames), float(frames.sum())
        moving = independent + frames[self._objects.may_have_split(places)].sum()
        labels, doubt = self._labels[places], self._doubt(places, weights)
        of_classes = np.dot(np.bincount(labels, weights, len(doubt)) ** 2, doubt)
        totals, variances = np.zeros((2, 3))
        for at, oddness in enumerate(self._oddness[places].T):
            totals[at] = np.dot(weights, oddness)
            rest = weights * (oddness - totals[at] / weights.sum())
            own, shared = max(independent, np.dot(rest, rest)), np.dot(rest[1:], rest[:-1])
            alike = min(_MOST_ALIKE, (own + shared) / (own - shared))
            variances[at] = max(moving, independent * alike)
        lasting = variances[1] / _WINDOWS_OF_THE_LEAD + _CALIBRATION_IN_THE_LEAD * of_classes
        return (
            float((totals / np.sqrt(variances + of_classes)).max()) / _STANDARD_ERRORS,
            float(totals[1]) / math.sqrt(lasting) / _STANDARD_ERRORS,
            _STANDARD_ERRORS * math.sqrt(of_classes) / weights.sum(),
        )
