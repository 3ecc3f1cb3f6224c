"""Noticing a change to a part of the objects, as under one lamp or one camera of several.

The other objects dilute it in any mean. So the objects that share a direction most are picked out.
Some always do, by chance or because they have the same background. The score adds how far they
share it beyond that to how odd they are by the other measures.
"""

import math

import numpy as np

from edgetta.policy.drift.shift import Objects

_SHARE, _ROUNDS = 0.3, 3  # of the objects that are picked, and how often the pick is improved
_LEAST_OBJECTS = 50
_BY_PICKING = 2  # standard errors that the group's cosine gains by being picked
_ON_ONE_SIDE = 1.3  # variances that it gains besides, which matters where there are few features
_SLIGHT = 0.15  # a gain that is not drift, in the cosines' standard deviations
_CLEAR = 2.3  # times that, which is drift by itself
_ODD = 1.15  # the same for the group's mean of the other measures, in their standard deviations
_CHANCE = 0.04  # the variance of that mean, if its classes' usual values were exact
_ENOUGH_FRAMES = 0.2  # of all; a few objects that are hard to follow fill many places, with few


def part_score(
    objects: Objects, oddness: np.ndarray, frames: np.ndarray, left_over: float
) -> float:
    """`oddness` and `frames` have a value for each object. `left_over` is a taught camera's."""
    if objects.weights.sum() < _LEAST_OBJECTS or not (whole := objects.agreement()):
        return 0.0
    picked = _pick(objects, whole.each)
    group = objects.take(picked)
    if not (own := group.agreement()):
        return 0.0
    total = group.weights.sum()
    by_chance = whole.spread * (_BY_PICKING / math.sqrt(total) + _ON_ONE_SIDE * whole.spread)
    gain = own.middle - whole.middle - by_chance
    class_error = np.dot((group.by_class() / total) ** 2, group.doubt)
    slight = _SLIGHT * whole.spread + own.of_classes + class_error / 2 + left_over
    odd = np.dot(group.weights, oddness[picked]) / total / math.sqrt(1 + class_error / _CHANCE)
    in_view = min(1, frames[picked].sum() / frames.sum() / _ENOUGH_FRAMES)
    return float(in_view * (gain / slight / _CLEAR + odd / _ODD))


def _pick(objects: Objects, likeness: np.ndarray) -> np.ndarray:
    """Those most like all the objects, and then in turn those most like the ones picked."""
    other_class = objects.labels[:, None] != objects.labels
    for _ in range(_ROUNDS):
        votes = objects.weights * (likeness >= objects.quantile(likeness, 1 - _SHARE))
        sums, counts = (np.einsum("nk,k->n", x, votes) for x in (objects.cosines, other_class))
        likeness = sums / np.maximum(1, counts)
    return likeness >= objects.quantile(likeness, 1 - _SHARE)
