"""Telling unknown objects and bad frames from what calibration saw.

A frame is unusual if either of two signs is. The first is the Mahalanobis distance from its
L2-normalised features to the nearest of its likeliest classes (Mahalanobis++, Müller and Hein
2025), which finds unrelated things. The second is a weak top logit, which does better on
look-alikes. A frame whose contrast and sharpness are odd for that class needs less of either.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from edgetta.columns import repeated
from edgetta.policy.answers import ACCEPTED, BAD_FRAME, UNKNOWN
from edgetta.policy.looks import Outputs

LIKELIEST = 5  # classes whose distance is measured, so that many classes cost no more
QUALITY_WEIGHT = 0.4
QUALITY_FLOOR = np.array([1, 0.05, 0.01], np.float32)  # of each quality, before its logarithm
_RENAMED = {
    "looks": "class_log_quality",
    "look_spread": "log_quality_spread",
    "usual": "score_offsets",
}
"""The arrays' names in format 2."""


class Inspection(NamedTuple):
    """What was made of each frame's first look."""

    novelty: np.ndarray  # NaN without checks
    reason: np.ndarray  # ACCEPTED, UNKNOWN or BAD_FRAME

    @staticmethod
    @lru_cache(maxsize=64)
    def passed(count: int) -> "Inspection":
        return Inspection(repeated(np.nan, count), repeated(ACCEPTED, count))

    def take(self, rows: Any) -> "Inspection":
        return Inspection(self.novelty[rows], self.reason[rows])


@dataclass(frozen=True, eq=False)
class Checks:
    """Arrays, as they are stored in the bundle."""

    means: np.ndarray  # (classes, features)
    basis: np.ndarray  # (rank, features): the directions in which classes vary most, scaled
    known: np.ndarray  # (classes,): which had images
    class_log_quality: np.ndarray  # (classes, 3): each class's mean `log_quality`
    log_quality_spread: np.ndarray  # (3,): its standard deviation inside a class
    score_offsets: np.ndarray  # (classes, 3): each sign's usual value near each class
    spread: np.ndarray  # (3,): how far over that each sign goes in unusual calibration images
    ranking: np.ndarray  # the calibration images' scores, ascending
    limit: np.ndarray  # the score over which a frame is unknown
    quality_range: np.ndarray  # (2, 3): the lowest and highest of a usable frame
    confidence_floor: np.ndarray  # what confidence alone would need, to give up as many frames
    # The least that the third sign counts for. Format 2 had no floor.
    least_oddness: np.ndarray = field(default_factory=lambda: np.array(-np.inf))

    @staticmethod
    def from_stored(arrays: Mapping[str, np.ndarray]) -> "Checks":
        return Checks(**{_RENAMED.get(name, name): array for name, array in arrays.items()})

    def inspect(self, outputs: Outputs) -> Inspection:
        """The verdict on each frame's first look."""
        logits, features, quality = (each[:, 0] for each in outputs[:3])
        fitted = self.means, self.basis, self.known, self.class_log_quality, self.log_quality_spread
        nearest, signs = measure(logits, features, quality, *fitted)
        scores = combine((signs - self.score_offsets[nearest]) / self.spread, self.least_oddness)
        return self.verdict(scores, quality)

    def verdict(self, scores: np.ndarray, quality: np.ndarray) -> Inspection:
        low, high = self.quality_range
        bad = ((quality < low) | (quality > high)).any(axis=1)
        novelty = np.searchsorted(self.ranking, scores) / len(self.ranking)
        return Inspection(novelty, np.where(bad, BAD_FRAME, UNKNOWN * (scores > self.limit)))


def combine(signs: np.ndarray, least_oddness: np.ndarray) -> np.ndarray:
    oddness = np.maximum(signs[:, 2], least_oddness)
    return np.maximum(signs[:, 0], signs[:, 1]) + QUALITY_WEIGHT * oddness


def log_quality(quality: np.ndarray) -> np.ndarray:
    """Logarithms, so that the same ratio is the same distance in a dull class and a vivid one."""
    return np.log(quality + QUALITY_FLOOR)


def unit_length(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(1e-12, np.linalg.norm(features, axis=1, keepdims=True))


def measure(
    logits: np.ndarray,
    features: np.ndarray,
    quality: np.ndarray,
    means: np.ndarray,
    basis: np.ndarray,
    known: np.ndarray,
    class_log_quality: np.ndarray,
    log_quality_spread: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's nearest class of those that are `known`, and its three signs.

    einsum is used since BLAS would wake threads that go on spinning against the model's own.
    """
    ranks = np.where(known, -logits, np.inf)
    count = min(LIKELIEST, int(known.sum()))
    likeliest = np.argpartition(ranks, count - 1, axis=1)[:, :count]
    gaps = unit_length(features)[:, None] - means[likeliest]
    along = np.einsum("nkf,rf->nkr", gaps, basis)
    squares = np.einsum("nkf,nkf->nk", gaps, gaps) - np.einsum("nkr,nkr->nk", along, along)
    nearest = likeliest[np.arange(len(logits)), squares.argmin(axis=1)]
    distance = np.log(np.maximum(squares.min(axis=1), 1e-12))
    oddness = np.linalg.norm(
        (log_quality(quality) - class_log_quality[nearest]) / log_quality_spread, axis=1
    )
    return nearest, np.stack([distance, logits.mean(axis=1) - logits.max(axis=1), oddness], axis=1)
