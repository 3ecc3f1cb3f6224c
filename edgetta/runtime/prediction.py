"""The answer for one frame."""

import math
from dataclasses import dataclass, field

import numpy as np

from edgetta.errors import EdgettaError
from edgetta.policy.answers import REASONS, STOPS, Decisions


@dataclass(frozen=True, eq=False)
class Prediction:
    """One frame's answer.

    - `label`, `index` and `confidence`: the class, and the calibrated probability that it is right.
    - `probs`: every class's probability as float32, in the order of `Classifier.labels`. No later
      call changes them.
    - `accepted`: whether to act on it. If not, `reason` says why: "unsure" (under the confidence
      that the target accuracy needs, or an added class that no lesson confirmed may take others'
      frames), "drift" (frames have changed, so the policy's promise does not hold, or a class that
      `teach` added is in doubt), "unknown" (like no calibrated class) or "bad frame". More may be
      added. A bundle that is not calibrated accepts everything.
    - `novelty`: the share of calibration images that were less unusual; None without checks.
    - `stress`: how unsure the first stage was. Higher is less sure.
    - `passes`: its cost in full-size passes. `stage` is the last stage that ran, from 0.
    - `stop`: why no more ran. "confident" needed no more, "stable" had stopped changing,
      "exhausted" had every view, and "deadline" and "budget" met a limit. In a stream, "reused"
      was not run, and "continuing" will be looked at again in its next frame. More may be added.
    - `age`: how many frames ago the model last looked at it; always 0 outside a stream.
    - `elapsed_ms` and `late`: the time from entry into the call, and whether that was too long.
    """

    label: str
    index: int
    confidence: float
    probs: np.ndarray = field(repr=False)
    accepted: bool
    stress: float
    passes: float
    stage: int
    stop: str
    elapsed_ms: float
    late: bool
    _labels: tuple[str, ...] = field(repr=False)
    reason: str | None = None
    novelty: float | None = None
    age: int = 0

    def topk(self, k: int = 5) -> list[tuple[str, float]]:
        """The `k` likeliest labels and their probabilities. With costs, `label` may not lead."""
        if k < 1:
            raise EdgettaError(f"topk needs a k of 1 or more, not {k}.")
        order = np.argsort(-self.probs, kind="stable")[:k]
        return [(self._labels[index], float(self.probs[index])) for index in order]


def predictions(
    answers: Decisions, labels: tuple[str, ...], elapsed_ms: float, late: bool
) -> list[Prediction | None]:
    """None for a row that has no answer."""
    all_probs, *arrays = answers
    made: list[Prediction | None] = []
    columns = zip(*map(np.ndarray.tolist, arrays), strict=True)
    for row, (index, stress, passes, stage, stop, reason, novelty, age) in enumerate(columns):
        probs = all_probs[row].copy()
        prediction = object.__new__(Prediction)  # a frozen __init__ would double a box's host time
        prediction.__dict__.update(
            label=labels[index],
            index=index,
            confidence=probs.item(index),
            probs=probs,
            accepted=not reason,
            stress=stress,
            passes=passes,
            stage=stage,
            stop=STOPS[stop],
            elapsed_ms=elapsed_ms,
            late=late,
            _labels=labels,
            reason=REASONS[reason],
            novelty=None if math.isnan(novelty) else novelty,
            age=age,
        )
        made.append(prediction if age >= 0 else None)
    return made
