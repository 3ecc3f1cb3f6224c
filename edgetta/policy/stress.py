"""The stress score (SA-TTS eq. 2 to 5)."""

from collections.abc import Sequence

import numpy as np

from edgetta.columns import row_numbers
from edgetta.policy.fusion import Mix, fuse, log_softmax
from edgetta.policy.schema import Feature, Stage


def feature(name: Feature, mix: Mix, views: np.ndarray) -> np.ndarray:
    """One raw feature (n,) of a mix, and of the logits (n, views, classes) that went into it."""
    if name == "margin":
        return margin(mix)
    if name == "entropy":
        return _entropy(log_softmax(mix.scores))
    views = log_softmax(views)
    mean, _ = fuse(views, [1.0] * views.shape[1], "mean")
    return _entropy(mean) - _entropy(views).mean(axis=1)  # this is the views' mean KL to their mean


def margin(mix: Mix) -> np.ndarray:
    """1 - (p1 - p2). The top class is left out of the sums, so a sure frame keeps its digits."""
    odds = np.exp(mix.scores)
    odds.put(row_numbers(*odds.shape) + mix.top, 0)
    rest = np.add.reduce(odds, 1)
    return (rest + np.maximum.reduce(odds, 1)) / (rest + 1)


def cost_margin(mix: Mix, costs: Sequence[float], temperature: float) -> np.ndarray:
    """The margin between the two labels of least expected cost; with no costs, the plain one."""
    if not costs:
        return margin(mix)
    return margin(Mix.of(mix.scores / temperature + np.log(costs).astype(mix.scores.dtype)))


def stage_stress(
    stage: Stage, mix: Mix, views: np.ndarray, costs: Sequence[float] = ()
) -> np.ndarray:
    if stage.probe:
        views = views[:, list(stage.probe)]
        mix = Mix.of(fuse(log_softmax(views), [1.0] * len(stage.probe), "mean")[0])
    total = None
    for term in stage.stress:
        if term.feature == "cost_margin":
            part = cost_margin(mix, costs, term.temperature or 1.0).astype(float)
        else:
            part = feature(term.feature, mix, views).astype(float)
        if (term.mean, term.weight) != (0, term.std):  # an uncalibrated policy's changes nothing
            part = (part - term.mean) * (term.weight / term.std)
        total = part if total is None else total + part
    return np.zeros(len(views)) if total is None else total


def _entropy(log_probs: np.ndarray) -> np.ndarray:
    return -(np.exp(log_probs) * log_probs).sum(axis=-1)
