"""Telling whether a lesson would do harm, from held-out answers before it and after it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgetta.calibrate.unseen import MOST_FALSE_ALARMS
from edgetta.replay.metrics import ece

_MOST_LOSS = 0.015  # of the accuracy on the old images, or on the new
_OLD_CLASS_LIMITS = 0.25, 2.5  # as `Comparison.loses` takes them
_LEAST_JUDGED = 10  # new images, for saying that they were not learnt


class Outcome(NamedTuple):
    """Shares are fractions of 1."""

    images: int
    before: float
    after: float
    ece: float  # after


class Comparison(NamedTuple):
    """One entry for each image."""

    truth: np.ndarray
    before: np.ndarray  # whether it was right
    answers: np.ndarray  # the label that it got after
    confidence: np.ndarray  # after

    @property
    def after(self) -> np.ndarray:
        return self.answers == self.truth

    def outcome(self) -> Outcome:
        shares = float(self.before.mean()), float(self.after.mean())
        return Outcome(len(self.truth), *shares, ece(self.confidence, self.after))

    def loses(self, most: float, errors: float, where: np.ndarray | slice = slice(None)) -> bool:
        """Whether it loses over `most`, and more than this many standard errors explain."""
        change = self.after[where].astype(int) - self.before[where]
        return -change.sum() > max(most * len(change), errors * math.sqrt(abs(change).sum()))


class Comparisons(NamedTuple):
    new: Comparison
    old: Comparison  # the calibration images
    earlier: Comparison | None  # those of earlier lessons


def find_harm(compared: Comparisons, labels: Sequence[str], excused: Sequence[int]) -> str | None:
    """The harm, in words. The `excused` classes' earlier images may lose."""
    new, old, earlier = compared
    if earlier:
        earlier = earlier._replace(before=earlier.before & ~np.isin(earlier.truth, excused))
    for images, name in (old, "old"), (new, "new"):
        if images.loses(_MOST_LOSS, 2):
            _, before, after, _ = images.outcome()
            return f"accuracy on the {name} images would fall from {before:.1%} to {after:.1%}"
    # A lesson may have only five images of a class, so there four of them must be enough. It may
    # also have favoured its classes, which a fuller one rightly takes back.
    by_class = [(old, "old", _OLD_CLASS_LIMITS)]
    by_class += [(earlier, "earlier taught", (0.4, 1.9))] if earlier else []
    for images, name, limits in by_class:
        for label in np.unique(images.truth[images.before & ~images.after]):
            if images.loses(*limits, own := images.truth == label):
                return (
                    f"of {own.sum()} {name} images of {labels[label]!r}, {images.after[own].sum()} "
                    f"would be right, where {images.before[own].sum()} are now"
                )
    if len(new.truth) >= _LEAST_JUDGED and new.after.mean() < min(0.5, 2 / len(labels)):
        return f"only {new.after.mean():.0%} of the new images would be right, which is near chance"
    return None


def find_false_alarms(old: Comparison, watched: Sequence[int], may_rise: bool) -> str | None:
    """As `find_harm`, from answers that heed the costs, which a change of confidence moves too.

    They `may_rise` where they are the price of a certified miss rate.
    """
    ordinary = ~np.isin(old.truth, watched)
    flagged = np.isin(old.answers, watched)[ordinary]
    too_many = flagged.sum() > MOST_FALSE_ALARMS * len(flagged)
    if too_many or (not may_rise and old.loses(*_OLD_CLASS_LIMITS, ordinary)):
        return (
            f"the policy's costs would flag {flagged.sum()} of {len(flagged)} ordinary old images"
        )
    return None
