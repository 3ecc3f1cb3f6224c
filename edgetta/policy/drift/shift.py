"""Whether objects of different classes have all moved the same way among the model's features.

Each object lies at some gap from its class's mean. Two gaps of different classes usually point in
unrelated directions, however odd the objects are. A new camera or light adds one direction to all
of them, which shows in their cosines long before it shows in their lengths. The directions that
taught cameras add are taken out first.
"""

import math
from typing import NamedTuple

import numpy as np

from edgetta.policy.drift.reference import DriftReference, signs_of
from edgetta.policy.drift.sightings import WINDOW

_STANDARD_ERRORS = 6
_TWINS = 0.5  # the cosine over which two places may show one object that is waved about
_SLACK = 1.4  # for a lesson whose images lay further out than its camera's usually do
_OF_ONE_CLASS = 0.03  # the cosine of its objects, since those that get other labels stay alike
_OF_DOUBT = 0.5  # the share of a class's `doubt` that is added to that


class SharedShift:
    """It keeps each object at the place that `RecentObjects` gave it."""

    def __init__(self, reference: DriftReference) -> None:
        self._slight, self._signs = float(reference.slight_shift), signs_of(reference.basis)
        self._taught = reference.taught_shifts * self._signs
        products = self._taught @ reference.taught_shifts.T
        self._removal = np.linalg.pinv(products, 1e-6) @ reference.taught_shifts
        self._left_over = float(reference.taught_left_over)
        # A lesson's own images lie further along their mean than the next ones will.
        self._expected = np.maximum(1e-6, products.diagonal() - self._left_over)
        self._along = np.zeros((WINDOW, len(self._taught)), np.float32)
        self._directions = np.zeros((WINDOW, len(self._signs)), np.float32)
        self._cosines = np.zeros((WINDOW, WINDOW), np.float32)

    def add(self, places: list[int], frames: list[int], directions: np.ndarray) -> None:
        """Each direction, a gap of unit length, joins the mean of that many frames at its place."""
        along = np.einsum("nf,tf->nt", directions, self._taught)
        directions = directions - np.einsum("nt,tf->nf", along, self._removal)
        for at, count, direction, own in zip(places, frames, directions, along, strict=True):
            self._along[at] += (own - self._along[at]) / count
            self._directions[at] += (direction - self._directions[at]) / count
        cosines = np.einsum("nf,kf->nk", self._directions[places] * self._signs, self._directions)
        self._cosines[places], self._cosines[:, places] = cosines, cosines.T

    def score(self, places: np.ndarray, objects: "Objects", frames: np.ndarray) -> float:
        """The middle object's mean cosine with those of other classes, over what is not drift."""
        if not (found := objects._replace(weights=objects.weights * frames).agreement()):
            return 0.0
        slight = (self._slight + _STANDARD_ERRORS * found.error) * found.spread
        return found.middle / float(slight + found.of_classes + self._left_by_lessons(places))

    def _left_by_lessons(self, places: np.ndarray) -> float:
        """The cosine that taught cameras may leave, as far as these objects lie along theirs."""
        if not len(self._expected):
            return self._left_over
        share = (self._along[places].mean(axis=0) / self._expected).max()
        return self._left_over * float(np.clip(_SLACK * share, 0, 1)) ** 2

    def objects(
        self, places: np.ndarray, restless: np.ndarray, labels: np.ndarray, doubt: np.ndarray
    ) -> "Objects":
        """`restless` places that point almost the same way share one object's weight."""
        cosines = self._cosines[places][:, places]
        lengths = np.sqrt(np.maximum(cosines.diagonal(), 1e-12))
        cosines /= np.outer(lengths, lengths)
        twins = np.count_nonzero(cosines[:, restless] > _TWINS, axis=1)
        weights = 1 / np.maximum(1, twins * restless)
        return Objects(cosines * (labels[:, None] != labels), weights, labels, doubt)


class Agreement(NamedTuple):
    """How far some objects point the same way as those of other classes."""

    each: np.ndarray  # each one's mean cosine
    middle: float
    spread: float  # the cosines' standard deviation
    error: float  # of their mean, in `spread`
    of_classes: float  # the cosine that a few classes can give by themselves


class Objects(NamedTuple):
    cosines: np.ndarray  # of each pair, and 0 within a class
    weights: np.ndarray
    labels: np.ndarray
    doubt: np.ndarray  # each class's; the error of its mean is in the gaps of all its objects

    def take(self, some: np.ndarray) -> "Objects":
        cosines = self.cosines[some][:, some]
        return Objects(cosines, self.weights[some], self.labels[some], self.doubt)

    def by_class(self) -> np.ndarray:
        return np.bincount(self.labels, self.weights, len(self.doubt))

    def quantile(self, values: np.ndarray, share: float) -> float:
        order = np.argsort(values)
        so_far = self.weights[order].cumsum()
        return float(values[order[np.searchsorted(so_far, share * so_far[-1])]])

    def agreement(self) -> Agreement | None:
        """None if they are all of one class."""
        cosines, weights, labels, doubt = self
        if (labels == labels[0]).all():
            return None
        by_class, total = self.by_class(), weights.sum()
        pairs = total**2 - np.dot(by_class, by_class)
        sums, squares = (np.einsum("nk,k->n", each, weights) for each in (cosines, cosines**2))
        mean, square = np.dot(weights, sums) / pairs, np.dot(weights, squares) / pairs
        variances = np.bincount(labels, weights**2, len(doubt)) + by_class**2 * doubt
        each = sums / (total - by_class[labels])
        return Agreement(
            each,
            self.quantile(each, 0.5),
            math.sqrt(max(0, square - mean**2)),
            math.sqrt(2 * (variances.sum() ** 2 - np.dot(variances, variances))) / pairs,
            np.dot((by_class / total) ** 2, _OF_DOUBT * doubt + _OF_ONE_CLASS),
        )
