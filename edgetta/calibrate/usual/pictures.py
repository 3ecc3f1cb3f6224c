"""Each class's usual contrast and sharpness, for the drift alarm.

Fog can make every object look to a model like one plain class, which its features then take for
another mix of classes. The picture still shows it.
"""

import numpy as np

from edgetta.policy.drift.reference import contrast_and_sharpness

_LEAST_SPREAD = 0.2  # so that a rig with very steady light may still be a quarter dimmer


def fit_qualities(
    quality: np.ndarray, labels: np.ndarray, cameras: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """`DriftReference.qualities` and `quality_spread`. A lesson moves all classes alike."""
    values, old = contrast_and_sharpness(quality), cameras == 0
    counts, means = np.bincount(labels[old], minlength=classes), np.zeros((classes, 2))
    np.add.at(means, labels[old], values[old] / counts[labels[old], None])
    gaps = values - means[labels]
    spread = np.sqrt((gaps[old] ** 2).sum(axis=0) / max(1, old.sum() - np.count_nonzero(counts)))
    known = counts[labels] > 0
    shifts = [gaps[known & (cameras == each)].mean(axis=0) for each in np.unique(cameras[known])]
    return means + np.array(shifts)[:, None], np.maximum(_LEAST_SPREAD, spread)
