"""Each class's usual contrast and sharpness, for the drift alarm.

Fog can make every object look to a model like one plain class, which its features then take for
another mix of classes. The picture still shows it.
"""

import numpy as np

from edgetta.calibrate.usual.classes import class_means
from edgetta.policy.drift.reference import contrast_and_sharpness

_LEAST_SPREAD = 0.2  # so that a rig with very steady light may still be a quarter dimmer
MOST_EMPTY, _PLAINER = 5, 6  # grey levels, and times the most vivid class, for an empty class
_EMPTY_MARGIN = 2
_ROUNDS = 5
_CLEARLY_APART = 2  # standard deviations; chance alone splits a lesson by about one


def fit_qualities(
    quality: np.ndarray, labels: np.ndarray, cameras: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """`DriftReference.qualities` and `quality_spread`. A lesson moves all classes alike."""
    values, old = contrast_and_sharpness(quality), cameras == 0
    counts = np.bincount(labels[old], minlength=classes)
    means = class_means(values[old], labels[old], classes)
    gaps = values - means[labels]
    spread = np.sqrt((gaps[old] ** 2).sum(axis=0) / max(1, old.sum() - np.count_nonzero(counts)))
    known = counts[labels] > 0
    spread = np.maximum(_LEAST_SPREAD, spread)
    lessons = [gaps[known & (cameras == each)] for each in np.unique(cameras[known & ~old])]
    shifts = [np.zeros(2), *(spread * _shift_of(lesson / spread) for lesson in lessons)]
    return means + np.array(shifts)[:, None], spread


def empty_below(qualities: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`DriftReference.empty_below`, from the calibrated camera's `qualities`.

    An empty belt looks the same through any lens, so its frames would hide a change in the others.
    """
    contrast = np.exp(qualities[:, 0])
    is_empty = contrast < min(MOST_EMPTY, contrast[known].max() / _PLAINER)
    return _EMPTY_MARGIN * contrast * is_empty


def _shift_of(gaps: np.ndarray) -> np.ndarray:
    """In standard deviations. A lesson may mix the new light with the old, which is left out."""
    shift = gaps.mean(axis=0)
    for _ in range(_ROUNDS):
        shift = gaps[gaps @ shift >= shift @ shift / 2].mean(axis=0)
    return shift if np.hypot(*shift) > _CLEARLY_APART else gaps.mean(axis=0)
