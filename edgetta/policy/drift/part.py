"""Noticing a change to a part of the objects, as under one lamp or one camera of several.

The other objects dilute it in any mean. So the objects that share a direction most are picked out.
Some always do, by chance or because they have the same background. It is drift only if they share
it clearly, are odd by the other measures too, and such a group keeps turning up among new objects.
"""

import math

import numpy as np

from edgetta.policy.drift.reference import DriftReference
from edgetta.policy.drift.shift import agreement, quantile

_SHARE, _ROUNDS = 0.3, 3  # of the objects that are picked, and how often the pick is improved
_TWINS = 0.5  # the cosine over which two places count as one object
_LEAST_OBJECTS = 50
_BY_PICKING = 2  # standard errors that the group's cosine gains by being picked
_CLEAR = 2  # times a slight shift
_CHANCE = 0.04  # the variance of the group's oddness, if its classes' usual values were exact
_LASTING = 80  # objects over which the score is averaged


class ChangedPart:
    def __init__(self, reference: DriftReference) -> None:
        self._reference, self._count, self._lasting = reference, 0, 0.0

    def score(
        self,
        count: int,
        cosines: np.ndarray,
        labels: np.ndarray,
        oddness: np.ndarray,
        doubt: np.ndarray,
    ) -> float:
        """`count` is that of all objects so far. `oddness` has one value for each recent one."""
        now = self._now(cosines, labels, oddness, doubt)
        self._lasting += (now - self._lasting) * -math.expm1((self._count - count) / _LASTING)
        self._count = count
        return min(now, self._lasting)

    def _now(
        self, cosines: np.ndarray, labels: np.ndarray, oddness: np.ndarray, doubt: np.ndarray
    ) -> float:
        lengths = np.sqrt(np.maximum(cosines.diagonal(), 1e-12))
        cosines = cosines / np.outer(lengths, lengths)
        twins = cosines > _TWINS
        weights, cosines = 1 / np.maximum(1, twins.sum(axis=1)), cosines * ~twins
        whole = agreement(cosines, weights, labels, doubt)
        if not whole or weights.sum() < _LEAST_OBJECTS:
            return 0.0
        picked = _pick(whole.each, cosines, weights, labels)
        weights, labels = weights[picked], labels[picked]
        group = agreement(cosines[picked][:, picked], weights, labels, doubt)
        if not group:
            return 0.0
        reference, total = self._reference, weights.sum()
        chance = _BY_PICKING * whole.spread / math.sqrt(total)
        slight = reference.slight_shift * whole.spread + reference.taught_left_over
        class_error = np.dot((np.bincount(labels, weights, len(doubt)) / total) ** 2, doubt)
        shared = (group.middle - whole.middle - chance) / (_CLEAR * (slight + group.of_classes))
        odd = np.dot(weights, oddness[picked]) / total / math.sqrt(1 + class_error / _CHANCE)
        return float(shared + odd)


def _pick(
    likeness: np.ndarray, cosines: np.ndarray, weights: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Those most like all objects, and then in turn those most like the ones picked."""
    other_class = labels[:, None] != labels
    for _ in range(_ROUNDS):
        votes = other_class * (weights * (likeness >= quantile(likeness, weights, 1 - _SHARE)))
        likeness = np.einsum("nk,nk->n", cosines, votes) / np.maximum(1, votes.sum(axis=1))
    return likeness >= quantile(likeness, weights, 1 - _SHARE)
