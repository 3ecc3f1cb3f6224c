"""Fitting the limits past which a frame is blank or saturated. Every policy gets them."""

import numpy as np

from edgetta.imaging.quality import Inspect
from edgetta.policy.schema import Policy, Usable
from edgetta.replay.bank import Replayer

_FLAT = 0.5  # grey levels of contrast: such an image shows nothing
_PLAIN = 2.0  # a class under this shows no more than sensor noise does
# However vivid the calibration images are, frames within these limits show something. So a dimmer
# day or a whiter background is not turned down.
_SURELY_USABLE = Usable(least_contrast=8.0, most_clipped=0.5, least_detail=3.5)
_ENOUGH_SAMPLES = 250  # independent ones; fewer may hold no dull or white image by chance
_POOREST_SHARE = 0.02  # of the images: a limit lies halfway from these to a blank frame
_MOST_LOST = 0.0075  # the share of the images that one limit may turn down


def fit_usable(bank: Replayer, policy: Policy, rows: np.ndarray) -> Usable:
    """Limits that lie halfway from the poorest images to a blank one.

    Stray blank images are left out. A class that is mostly blank, as "empty" may be, needs no
    contrast. With few independent images, the limits lie nearer to blank.
    """
    labels, outputs = bank.data.labels[rows], bank.outputs(policy.looks[:1], rows, Inspect.QUALITY)
    contrast, clipped = outputs.picture[:, 0].T.astype(float)
    blank = [at for at in np.unique(labels).tolist() if np.median(contrast[labels == at]) < _PLAIN]
    is_blank = np.isin(labels, blank)
    shows, good = (contrast >= _FLAT) & ~is_blank, (contrast >= _FLAT) | is_blank
    trust = (1 + min(1, len(np.unique(bank.data.samples[rows])) / _ENOUGH_SAMPLES)) / 2

    def least(values: np.ndarray, enough: float) -> float:
        return _limit(values[shows], labels[shows], enough, trust) if shows.any() else 0.0

    unclipped = _limit(1 - clipped[good], labels[good], 1 - _SURELY_USABLE.most_clipped, 1)
    return Usable(
        least_contrast=least(contrast, _SURELY_USABLE.least_contrast),
        most_clipped=1 - trust * unclipped,
        least_detail=least(contrast * (1 - clipped), _SURELY_USABLE.least_detail),
        blank_classes=tuple(blank),
    )


def _limit(values: np.ndarray, labels: np.ndarray, enough: float, trust: float) -> float:
    """Under nearly all values, and under most of each class's, so that a rare class is not lost."""
    by_class = np.array([np.quantile(values[labels == at], [0.1, 0.5]) for at in np.unique(labels)])
    must_pass = min(enough, np.quantile(values, _MOST_LOST), by_class[:, 0].min())
    poorest = min(np.quantile(values, _POOREST_SHARE), by_class[:, 1].min())
    return float(min(trust * must_pass, poorest / 2))
