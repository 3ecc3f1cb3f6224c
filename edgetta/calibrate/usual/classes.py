"""Where each class lies among a model's features. The checks and the drift alarm both use it."""

import numpy as np

from edgetta.calibrate.problem import sample
from edgetta.data.axes import principal_axes
from edgetta.policy.checks import unit_length

LEAST_SAMPLES = 20
_RANK = 128  # directions with a variance of their own; the others share one
_SHRINKAGE = 0.3  # of the mean variance, added to every direction's
_MOST_IMAGES = 4000


def class_means(values: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """A row for each class, which is zero if it has no values."""
    means = np.zeros((classes, values.shape[1]), np.float32)
    np.add.at(means, labels, values / np.bincount(labels)[labels, None].astype(np.float32))
    return means


def fit_classes(
    features: np.ndarray, labels: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`Checks.means`, `basis` and `known`."""
    features, counts = unit_length(features), np.bincount(labels, minlength=classes)
    means = class_means(features, labels, classes)
    some = sample(np.arange(len(labels)), _MOST_IMAGES)
    # Every class has an equal say in the covariance, however many images it has.
    gaps = features[some] - means[labels[some]]
    variances, directions = principal_axes(gaps / np.sqrt(counts[labels[some], None]))
    width = features.shape[1]
    floor = _SHRINKAGE * variances.sum() / width + 1e-12
    rank = min(_RANK, width - 1)
    rest = variances[rank:].sum() / (width - rank) + floor
    scales = np.sqrt(np.maximum(0, 1 - rest / (variances[:rank] + floor)))
    return means, (directions[:rank] * scales[:, None]).astype(np.float32), counts > 0


def samples_of_each(samples: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(np.unique([labels, samples], axis=1)[0], minlength=classes)


def error_of_means(samples: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """What the log distance to each class gains because its mean is taken from few samples.

    The squared distance from a new frame to the mean of n independent ones is 1 + 1/n times that to
    the true mean.
    """
    return np.log1p(1 / np.maximum(1, samples_of_each(samples, labels, classes)))
