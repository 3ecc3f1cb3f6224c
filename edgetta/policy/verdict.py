"""From probabilities to what a robot acts on: a label, and whether it is accepted or why not."""

import math
from collections.abc import Sequence

import numpy as np

from edgetta.imaging.quality import Inspect
from edgetta.policy.answers import BAD_FRAME, UNSURE
from edgetta.policy.checks import Checks, Inspection
from edgetta.policy.looks import Outputs
from edgetta.policy.schema import Policy


def wanted_outputs(policy: Policy, checks: Checks | None) -> Inspect:
    """What `inspect` needs of the first look, beside its logits."""
    if checks:
        return Inspect.FEATURES_AND_QUALITY
    return Inspect.QUALITY if policy.usable else Inspect.NOTHING


def inspect(outputs: Outputs, policy: Policy, checks: Checks | None) -> Inspection:
    """Whether each frame's first look shows a usable picture of a known thing."""
    found = checks.inspect(outputs) if checks else Inspection.passed(len(outputs.logits))
    if not (usable := policy.usable):
        return found
    contrast, clipped = outputs.picture[:, 0].T
    flat = (contrast < usable.least_contrast) | (contrast * (1 - clipped) < usable.least_detail)
    if usable.blank_classes:
        flat &= ~np.isin(outputs.logits[:, 0].argmax(axis=1), usable.blank_classes)
    bad = flat | (clipped > usable.most_clipped)
    return Inspection(found.novelty, np.where(bad, BAD_FRAME, found.reason))


def cheapest_labels(probs: np.ndarray, costs: Sequence[float] | np.ndarray) -> np.ndarray:
    """The labels of least expected cost, where `costs` holds the cost of missing each class."""
    return (probs * np.asarray(costs, np.float32)).argmax(axis=1)


def threshold(policy: Policy, cut_short: bool) -> float:
    """The confidence from which an answer is accepted."""
    if cut_short and (policy.target_accuracy or policy.max_miss):
        return math.inf if policy.accept_cut_short_above is None else policy.accept_cut_short_above
    return policy.accept_above or 0.0


def judge(
    probs: np.ndarray, labels: np.ndarray, accept_from: float | np.ndarray, inspected: np.ndarray
) -> np.ndarray:
    """Each answer's place in `REASONS`, where `inspected` is what the first look's gave."""
    confidence = probs[np.arange(len(labels)), labels].astype(float)
    return np.maximum(UNSURE * (confidence < accept_from), inspected)
