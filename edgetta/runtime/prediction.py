"""The answer for one frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgetta.errors import EdgettaError
from edgetta.policy.decide import STOPS, Exit
from edgetta.policy.tracking import Answer
from edgetta.policy.verdict import REASONS


@dataclass(frozen=True, eq=False)
class Prediction:
    """One frame's answer.

    - `label`, `index` and `confidence`: the class, and the calibrated probability that it is right.
    - `probs`: every class's probability as float32, in the order of `Classifier.labels`. No later
      call changes them.
    - `accepted`: whether to act on it. If not, `reason` says why: "unsure" (under the confidence
      that the target accuracy needs), "unknown" (like no calibrated class) or "bad frame". More may
      be added. A policy with no target and no checks accepts everything.
    - `novelty`: the share of calibration images that were less unusual; None without checks.
    - `stress`: how unsure the first stage was. Higher is less sure.
    - `passes`: its cost in full-size passes. `stage` is the last stage that ran, from 0.
    - `stop`: why no more ran. "confident" needed no more, "stable" had stopped changing,
      "exhausted" had every view, and "deadline" and "budget" met a limit. In a stream, "reused"
      was not run, and "continuing" gets another view on its next frame. More may be added.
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


def fill_in(
    answers: list[Any],
    places: Sequence[int],
    exit: Exit,
    labels: tuple[str, ...],
    elapsed_ms: float,
    late: bool,
) -> None:
    """Put a prediction for each of an exit's rows at `answers[places[row]]`."""
    shared = {
        "passes": exit.passes,
        "stage": exit.stage,
        "stop": STOPS[exit.stop],
        "elapsed_ms": elapsed_ms,
        "late": late,
        "_labels": labels,
    }
    indices, stresses = exit.labels.tolist(), exit.stress.tolist()
    for at, row in enumerate(exit.rows.tolist()):
        reason = None if exit.reason is None else REASONS[exit.reason[at]]
        index, probs = indices[at], exit.probs[at].copy()
        # A frozen dataclass's own __init__ takes three times as long.
        prediction = answers[places[row]] = object.__new__(Prediction)
        prediction.__dict__.update(
            shared,
            label=labels[index],
            index=index,
            confidence=probs.item(index),
            probs=probs,
            accepted=reason is None,
            reason=reason,
            novelty=None if exit.novelty is None else exit.novelty.item(at),
            stress=stresses[at],
        )


def from_tracker(
    answer: Answer, labels: tuple[str, ...], elapsed_ms: float, late: bool
) -> Prediction:
    prediction = object.__new__(Prediction)
    prediction.__dict__.update(
        label=labels[answer.label],
        index=answer.label,
        confidence=answer.probs.item(answer.label),
        probs=answer.probs.copy(),
        accepted=not answer.reason,
        reason=REASONS[answer.reason],
        novelty=answer.novelty,
        stress=answer.stress,
        passes=answer.passes,
        stage=0,
        stop=STOPS[answer.stop],
        age=answer.age,
        elapsed_ms=elapsed_ms,
        late=late,
        _labels=labels,
    )
    return prediction
