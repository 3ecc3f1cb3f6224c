"""Fitting temperatures by log-likelihood."""

import numpy as np

from edgetta.policy.fusion import log_softmax
from edgetta.replay.bank import chunks

_RANGE = (0.02, 50.0)  # of the inverse temperature


def is_at_limit(temperature: float) -> bool:
    return not 1.05 * _RANGE[0] < 1 / temperature < _RANGE[1] / 1.05


def fit_temperature(
    scores: np.ndarray, labels: np.ndarray, toward: float = 1.0, strength: float = 1.0
) -> float:
    """The likeliest temperature for `scores` (n, classes), under a prior around `toward`.

    `strength` is the prior's precision for the relative change of the inverse temperature. It is
    what keeps the answer finite for an exit whose few frames were all right.
    """
    prior = inverse = 1 / toward
    precision = strength / prior**2
    for _ in range(50):  # Newton's method: the loss is convex in the inverse temperature
        slope, curve = precision * (inverse - prior), precision
        for rows in chunks(np.arange(len(labels)), scores.shape[1]):
            values = scores[rows]
            probs = np.exp(log_softmax(values * inverse))
            mean = np.einsum("nc,nc->n", probs, values)
            slope += (mean - values[np.arange(len(rows)), labels[rows]]).sum()
            curve += (np.einsum("nc,nc,nc->n", probs, values, values) - mean**2).sum()
        step = np.clip(-slope / curve, -inverse / 3, inverse / 2)
        before, inverse = inverse, float(np.clip(inverse + step, *_RANGE))
        if abs(inverse - before) < 2e-3 * inverse:
            break
    return 1 / inverse
