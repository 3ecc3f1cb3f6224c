"""`policy.fusion` and `policy.stress` as nodes, for one frame. Rows are views; columns, classes."""

from collections.abc import Sequence

import numpy as np

from edgetta.package.scope import Value, integers
from edgetta.policy.fusion import BELOW_LIMIT
from edgetta.policy.schema import Stage

_TINY = 1e-37


def log_softmax(scores: Value) -> Value:
    return scores.op("LogSoftmax", axis=-1)


def is_top(scores: Value, classes: int) -> Value:
    """1 for the first of the highest, and 0 for every other class."""
    return scores.argmax().op("Equal", np.arange(classes)).as_float()


def fuse(
    log_probs: Value, weights: Sequence[float], pool: str, classes: int, keep_label: bool = False
) -> tuple[Value, Value | None]:
    """The mix's log-probabilities and, if the label is kept, the denial."""
    first = log_probs.take(integers(0))
    if not any(weights[1:]):
        return first, None
    shares = (np.array(weights) / sum(weights))[:, None]
    mixed = ((log_probs if pool == "log" else log_probs.op("Exp")) * shares).sum(0)
    denial = None
    if keep_label:
        label, own = is_top(first, classes), first if pool == "log" else first.op("Exp")
        free = mixed.op("Softmax", axis=-1) if pool == "log" else mixed
        denial = free.max() - (free * label).sum()
        lead, lag = (own * label).sum() - own, mixed - (mixed * label).sum()
        limits = (lag > 0).op("Where", lead / (lead + lag).op("Max", _TINY), 2)
        mixed = own + (limits.min() * BELOW_LIMIT).op("Min", 1) * (mixed - own)
    return log_softmax(mixed) if pool == "log" else mixed.op("Max", _TINY).op("Log"), denial


def stress(
    stage: Stage, mix: Value, log_probs: Value, classes: int, costs: Sequence[float]
) -> Value:
    count = len(stage.probe or stage.weights)
    if stage.probe:
        log_probs = log_probs.take(integers(*stage.probe))
        mix, _ = fuse(log_probs, [1.0] * count, "mean", classes)
    total = mix.writer.constant([[0]])
    for term in stage.stress:
        if term.feature == "entropy":
            part = _entropy(mix)
        elif term.feature == "disagreement":
            mean, _ = fuse(log_probs, [1.0] * count, "mean", classes)
            part = _entropy(mean) - _entropy(log_probs).mean(0)
        elif term.feature == "cost_margin" and costs:
            part = _margin(mix / (term.temperature or 1.0) + np.log(costs), classes)
        else:
            part = _margin(mix, classes)
        total += (part - term.mean) * (term.weight / term.std)
    return total


def _margin(scores: Value, classes: int) -> Value:
    odds = (scores - scores.max()).op("Exp")
    others = odds - odds * is_top(scores, classes)
    return (others.sum() + others.max()) / (others.sum() + 1)


def _entropy(log_probs: Value) -> Value:
    return (log_probs.op("Exp") * log_probs).sum().op("Neg")
