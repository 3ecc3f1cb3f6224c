"""Accuracy, calibration and cost of a policy's decisions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgetta.errors import require
from edgetta.policy.answers import ACCEPTED, REASONS, Decisions

BINS = 15


@dataclass(frozen=True)
class Scores:
    """Shares are fractions of 1. Gains and changed labels are against one pass."""

    top1: float
    gain: float
    gain_interval: tuple[float, float]  # paired, 95%
    nll: float
    ece: float
    top_label_brier: float
    multiclass_brier: float
    fixed: int
    broken: int
    passes: float
    coverage: float | None  # the share accepted, for a policy that can decline to accept
    accepted_top1: float | None
    top1_interval: tuple[float, float]
    balanced_accuracy: float  # the mean recall of the classes that have images
    rejected: dict[str, float]  # shares, by reason
    mean_cost: float | None  # in ordinary errors an image, where classes have costs


class ClassScore(NamedTuple):
    label: str
    images: int
    recall: float | None  # of its images, the share given its label; None if it has none
    precision: float | None  # of the images given its label, the share that are it


def class_scores(guesses: np.ndarray, truth: np.ndarray, names: Sequence[str]) -> list[ClassScore]:
    """For each class that has images or was guessed."""
    images, guessed, right = (
        np.bincount(x, minlength=len(names)).tolist()
        for x in (truth, guesses, truth[guesses == truth])
    )
    return [
        ClassScore(name, count, hits / count if count else None, hits / said if said else None)
        for name, count, said, hits in zip(names, images, guessed, right, strict=True)
        if count or said
    ]


def balanced_accuracy(guesses: np.ndarray, labels: np.ndarray) -> float:
    """The mean recall of the classes that have images."""
    counts = np.bincount(labels)
    return float(np.mean(np.bincount(labels, guesses == labels)[counts > 0] / counts[counts > 0]))


def reliability(
    confidence: np.ndarray, correct: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each right-closed bin's count, mean confidence and accuracy; zeros for an empty bin."""
    bins = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], confidence)
    counts = np.bincount(bins, minlength=BINS)
    means = (np.bincount(bins, x, BINS) / np.maximum(counts, 1) for x in (confidence, correct))
    return counts, next(means), next(means)


def ece(confidence: np.ndarray, correct: np.ndarray) -> float:
    counts, stated, observed = reliability(confidence, correct)
    return float(counts @ np.abs(stated - observed) / counts.sum())


def mean_interval(values: np.ndarray, samples: np.ndarray) -> tuple[float, float]:
    """The 95% interval for the mean of per-image values, where a group of images counts once."""
    mean, (_, sample) = float(values.mean()), np.unique(samples, return_inverse=True)
    totals = np.bincount(sample, values - mean)
    if len(totals) < 2:
        return -math.inf, math.inf
    error = math.sqrt(totals @ totals * len(totals) / (len(totals) - 1)) / len(values)
    half = error * float(require("scipy.special", "cpu").stdtrit(len(totals) - 1, 0.975))
    return mean - half, mean + half


def mean_cost(decisions: Decisions, labels: np.ndarray, costs: Sequence[float]) -> float:
    """In ordinary errors an image."""
    return float(np.mean((decisions.index != labels) * np.array(costs)[labels]))


def score(
    decisions: Decisions,
    labels: np.ndarray,
    baseline: np.ndarray,
    samples: np.ndarray,
    judged: bool = False,
    costs: Sequence[float] = (),
) -> Scores:
    """`baseline` holds the labels that gains are measured against, and `samples` is as from
    `LabelledSet.samples`. `judged` says that the policy has a target or checks."""
    correct, confidence = decisions.index == labels, decisions.confidence.astype(float)
    change = correct.astype(int) - (baseline == labels)
    of_truth = decisions.probs[np.arange(len(labels)), labels].astype(float)
    squares = np.einsum("nc,nc->n", decisions.probs, decisions.probs)
    kept = correct[decisions.accepted & judged]
    shares = np.bincount(decisions.reason, minlength=len(REASONS)) / len(labels)
    return Scores(
        top1=float(correct.mean()),
        gain=float(change.mean()),
        gain_interval=_clipped(mean_interval(change, samples), -1),
        nll=float(-np.log(np.maximum(of_truth, np.finfo(np.float32).tiny)).mean()),
        ece=ece(confidence, correct),
        top_label_brier=float(((confidence - correct) ** 2).mean()),
        multiclass_brier=float((squares - 2 * of_truth + 1).mean()),
        fixed=int((change > 0).sum()),
        broken=int((change < 0).sum()),
        passes=float(decisions.passes.mean()),
        coverage=float(shares[ACCEPTED]) if judged else None,
        accepted_top1=float(kept.mean()) if len(kept) else None,
        top1_interval=_clipped(mean_interval(correct, samples), 0),
        balanced_accuracy=balanced_accuracy(decisions.index, labels),
        rejected={name: float(x) for name, x in zip(REASONS, shares, strict=True) if name and x},
        mean_cost=mean_cost(decisions, labels, costs) if costs else None,
    )


def _clipped(interval: tuple[float, float], lowest: float) -> tuple[float, float]:
    return max(lowest, interval[0]), min(1.0, interval[1])
