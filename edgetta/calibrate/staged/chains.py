"""Putting views in order: after a first one, those that help most for what they cost."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgetta.calibrate.staged.budget import Budget
from edgetta.calibrate.staged.survey import Survey, tempered
from edgetta.imaging.views import View

_TRUST_IN_LABELS = 0.5
_WEIGHTS = np.array([0.5, 1, 2, 4], np.float32)  # for a new view, over the mean of those before it
_LEAST_GAIN = 1e-5  # in cross-entropy; under this it is rounding


class Link(NamedTuple):
    """One stage of a chain."""

    views: tuple[View, ...]  # of one size
    weights: tuple[float, ...]  # of every view so far
    scores: np.ndarray  # their mix, as (rivals, images)


class _Mixed(NamedTuple):
    chosen: tuple[int, ...]
    weights: tuple[float, ...]
    scores: np.ndarray
    inverse: float  # of its temperature
    loss: float


def make_chain(
    survey: Survey, first: View, counts: Sequence[int], budget: Budget, thrift: float
) -> list[Link]:
    """Stages of up to `counts` views each, chosen by their gain over `cost ** thrift`."""
    belief, at = survey.belief(_TRUST_IN_LABELS), survey.views.index(first)
    inverse = np.array(1 / survey.temperature)
    for _ in range(4):
        _, inverse, loss = tempered(survey.scores[at], belief, inverse)
    mixed = _Mixed((at,), (1.0,), survey.scores[at], float(inverse), float(loss))
    mixed = _extend(survey, belief, mixed, first.size, counts[0] - 1)
    chain = [_link(survey, mixed, 0)]
    sizes = dict.fromkeys(view.size for view in survey.views)
    for count in counts[1:]:
        options, done = [], len(mixed.chosen)
        for size in sizes:
            longer = _extend(survey, belief, mixed, size, count)
            if added := len(longer.chosen) - done:
                options.append(
                    ((mixed.loss - longer.loss) / budget.effort(size, added) ** thrift, longer)
                )
        if not options:
            break
        mixed = max(options, key=lambda option: option[0])[1]
        chain.append(_link(survey, mixed, done))
    return chain


def _extend(survey: Survey, belief: np.ndarray, mixed: _Mixed, size: object, count: int) -> _Mixed:
    """The mix with up to `count` more views of one size, each the best one at its best weight."""
    for _ in range(count):
        free = [
            at
            for at, view in enumerate(survey.views)
            if view.size == size and at not in mixed.chosen
        ]
        if not free:
            break
        shares = _WEIGHTS / (_WEIGHTS + len(mixed.chosen))
        change = survey.scores[free] - mixed.scores
        best = tempered(mixed.scores + shares[1] * change, belief, mixed.inverse).least.argmin()
        trials = mixed.scores + shares[:, None, None] * change[best]
        _, inverses, losses = tempered(trials, belief, mixed.inverse)
        at = losses.argmin()
        if losses[at] > mixed.loss - _LEAST_GAIN:
            break
        weights = *mixed.weights, round(float(_WEIGHTS[at] * np.mean(mixed.weights)), 4)
        mixed = _Mixed(
            (*mixed.chosen, free[best]), weights, trials[at], float(inverses[at]), float(losses[at])
        )
    return mixed


def _link(survey: Survey, mixed: _Mixed, done: int) -> Link:
    return Link(tuple(survey.views[at] for at in mixed.chosen[done:]), mixed.weights, mixed.scores)
