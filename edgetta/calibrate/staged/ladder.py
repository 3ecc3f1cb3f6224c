"""How many frames climb to each stage of a chain, for each budget."""

from typing import NamedTuple

import numpy as np

from edgetta.calibrate.staged.budget import Budget
from edgetta.calibrate.staged.chains import Link
from edgetta.calibrate.staged.survey import Survey, softmax

_LEAST_PRICE = 0.0005  # of a pass, in errors a frame: what gains less is not bought
_PRICES = np.geomspace(_LEAST_PRICE, 0.3, 14)[:, None]
_ERRORS = 0.7  # standard errors of the mean cost held back, so that unseen images keep the budget
_TRUST_IN_LABELS = 0.15
_SOFTNESS = 0.1  # of the judge's temperature: a label that only just leads counts in part
_LEAST_STRESS = 1e-9


class Ladder(NamedTuple):
    chain: list[Link]
    shares: list[float]  # of all frames, that run each stage; none is 0
    worth: float  # the mean over frames, less the least price of the passes


class Climber:
    """One chain, with the best gates after its later stages for each of many prices of a pass."""

    def __init__(
        self, survey: Survey, chain: list[Link], budget: Budget, gate: float, keep_label: bool
    ) -> None:
        self._chain = chain
        stress, worth = zip(
            *(
                _trace(survey, link.scores, gate, chain[0].scores if keep_label else None)
                for link in chain
            ),
            strict=True,
        )
        stages = [(link.views[0].size, len(link.views)) for link in chain]
        self._costs = np.cumsum([budget.cost(*stage) for stage in stages])
        efforts = np.cumsum([budget.effort(*stage) for stage in stages])
        worths, images = np.array(worth), np.arange(len(worth[0]))
        orders = [np.argsort(-level, kind="stable") for level in stress]
        cuts = [gaps(level[order]) for level, order in zip(stress, orders, strict=True)]
        ranks = [np.argsort(order) for order in orders]
        goes = np.ones((len(chain), len(_PRICES), len(images)), bool)  # on, from each stage
        for _ in range(2):  # a gate depends on those before it and those after it
            last = np.full(goes.shape[1:], len(chain) - 1)
            for at in reversed(range(len(chain) - 1)):
                if at == 0:
                    climbed = last
                gain = worths[last, images] - worths[at] - _PRICES * (efforts[last] - efforts[at])
                totals = _running((gain * goes[:at].all(axis=0))[:, orders[at]])
                goes[at] = ranks[at] < np.where(cuts[at], totals, -np.inf).argmax(axis=1)[:, None]
                last = np.where(goes[at], last, at)
        # The first gate is left open, to be set by the budget. Arrays are (prices, frames sent on).
        self._last = last = (climbed if len(chain) > 1 else last)[:, orders[0]]
        net = worths - _LEAST_PRICE * efforts[:, None]
        gains = _running(net[last, orders[0]] - net[0, orders[0]]) + net[0].sum()
        self._worth = np.where(cuts[0], gains / len(images), -np.inf)
        extra = self._costs[last] - self._costs[0]
        self._extra, self._squares = _running(extra) / len(images), _running(extra**2) / len(images)

    def within(self, limit: float, count: int) -> Ladder | None:
        """The best ladder that keeps a budget, judged from `count` images."""
        spread = np.sqrt(np.maximum(0, self._squares - self._extra**2))
        fits = self._costs[0] + self._extra + _ERRORS * spread / np.sqrt(count) <= limit + 1e-9
        if not fits.any():
            return None
        worth = np.where(fits, self._worth, -np.inf)
        price, sent = np.unravel_index(worth.argmax(), worth.shape)
        last, frames = self._last[price, :sent], self._last.shape[1]
        shares = [1.0, *(np.sum(last >= at) / frames for at in range(1, last.max(initial=0) + 1))]
        return Ladder(self._chain[: len(shares)], shares, float(worth[price, sent]))


def gaps(ranked: np.ndarray) -> np.ndarray:
    """For 0, 1, ... of these descending levels: whether a threshold can send just that many on."""
    lower = np.append(ranked[1:], 0)
    return np.append(True, ranked - lower > 1e-5 * ranked + _LEAST_STRESS)


def _running(values: np.ndarray) -> np.ndarray:
    """The sums of the first 0, 1, ... of each row."""
    return np.pad(values, [(0, 0), (1, 0)]).cumsum(axis=1)


def _trace(
    survey: Survey, scores: np.ndarray, gate: float, kept: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's stress and worth, if it stops with these scores.

    Worth is the chance that the answer is right, times its class's cost. With the label of the
    scores `kept`, it is minus the squared error of the confidence.
    """
    belief, weighed = survey.belief(_TRUST_IN_LABELS), scores / gate + np.log(survey.costs)
    probs, images = softmax(weighed.astype(float)), np.arange(scores.shape[1])
    label = (weighed if kept is None else kept).argmax(axis=0)
    own, probs[label, images] = probs[label, images], 0
    stress = np.minimum(1 + 1e-3 * (1 - own), probs.sum(axis=0) + probs.max(axis=0))
    if kept is not None:
        return stress, -((softmax(scores / survey.temperature) - belief)[label, images] ** 2)
    answers = softmax(weighed * (gate / survey.temperature / _SOFTNESS))
    return stress, (answers * belief * survey.costs).sum(axis=0)
