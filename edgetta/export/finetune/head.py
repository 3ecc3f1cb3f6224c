"""Fitting a linear head: multinomial logistic regression with an L2 penalty.

scikit-learn finds the same optimum, but has no preconditioner and takes several times as long.
"""

import math
from dataclasses import dataclass

import numpy as np

from edgetta.data.folds import deal
from edgetta.errors import require
from edgetta.progress import progress
from edgetta.text import get_logger

log = get_logger(__name__)

_STRENGTHS = 10.0 ** np.arange(0, -6.1, -0.5)
"""Penalties on the mean loss, for features of unit mean variance, strongest first."""
_UNTESTED_STRENGTH = 0.01
_HELD_OUT = 0.2
_MAX_ITERATIONS = 1000


@dataclass(frozen=True)
class Head:
    weight: np.ndarray  # (classes, features)
    bias: np.ndarray
    strength: float
    held: np.ndarray  # the rows on which the strength was chosen
    guesses: np.ndarray  # their labels from a fit that they had no part in


def fit_head(
    features: np.ndarray, labels: np.ndarray, classes: int, groups: np.ndarray | None = None
) -> Head:
    """Choose the penalty by held-out log-likelihood, then fit all the images to convergence.

    Images with the same entry in `groups` are held out together.
    """
    mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    x = features.astype(np.float32) - mean
    scale = math.sqrt(float(np.mean(np.square(x), dtype=np.float64))) or 1.0
    x /= scale
    # On principal axes the penalty is unchanged, and a diagonal preconditioner is a good one.
    variances, axes = np.linalg.eigh((x.T @ x).astype(np.float64) / len(x))
    x = np.column_stack([x @ axes.astype(np.float32), np.ones(len(x), np.float32)])
    variances = np.append(variances.clip(0), 1)
    samples = np.arange(len(x)) if groups is None else groups
    held = deal(samples, labels, [_HELD_OUT, 1 - _HELD_OUT]) == 0
    held &= np.isin(labels, labels[~held])  # a class cannot be learnt from no images
    best = np.zeros((x.shape[1], classes))
    strength, guesses, lowest = _UNTESTED_STRENGTH, labels[:0], math.inf
    with progress("Fitting the head") as advance:
        kept = x[~held]
        for trial in _STRENGTHS if held.any() else ():
            weights = _solve(kept, labels[~held], variances, trial, best, tolerance=1e-5)
            logits = x[held] @ weights.astype(np.float32)
            found = logits.argmax(axis=1)
            loss = _loss(logits, labels[held])
            if loss > lowest - 1e-3:
                break
            best, strength, guesses, lowest = weights, float(trial), found, loss
            advance(1)
        best = _solve(x, labels, variances, strength, best, tolerance=1e-7)
    weight = (axes @ best[:-1]).T / scale
    bias = best[-1] - weight @ mean
    return Head(
        weight.astype(np.float32), bias.astype(np.float32), strength, np.flatnonzero(held), guesses
    )


def _loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """Mean cross-entropy. The logits are overwritten with their probabilities."""
    logits -= logits.max(axis=1, keepdims=True)
    own = logits[np.arange(len(labels)), labels]
    np.exp(logits.clip(-50, out=logits), out=logits)  # denormal numbers would slow the products
    total = logits.sum(axis=1, keepdims=True)
    logits /= total
    return float(np.mean(np.log(total[:, 0]) - own, dtype=np.float64))


def _solve(
    x: np.ndarray,
    labels: np.ndarray,
    variances: np.ndarray,
    strength: float,
    start: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    """Weights (features + 1, classes) by L-BFGS. The last row is the bias, and has no penalty."""
    penalty = np.append(np.full(len(variances) - 1, strength), 0)[:, None]
    step = 1 / np.sqrt(variances[:, None] * 0.3 / start.shape[1] + penalty)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(start.shape) * step
        errors = x @ weights.astype(np.float32)
        loss = _loss(errors, labels) + 0.5 * float(np.sum(penalty * weights**2))
        errors[np.arange(len(x)), labels] -= 1
        return loss, ((x.T @ errors / len(x) + penalty * weights) * step).ravel()

    minimize = require("scipy.optimize", "export").minimize
    # scipy's wheel has a BLAS of its own, whose waiting threads take the cores from numpy's.
    pools = require("threadpoolctl", "export").ThreadpoolController()
    own = [pool["filepath"] for pool in pools.info() if "scipy.libs" in pool["filepath"]]
    with pools.select(filepath=own).limit(limits=1):
        result = minimize(
            objective,
            (start / step).ravel(),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _MAX_ITERATIONS, "ftol": tolerance, "gtol": 1e-7},
        )
    if result.nit >= _MAX_ITERATIONS:
        log.warning("The head had not converged after %d iterations.", result.nit)
    return result.x.reshape(start.shape) * step
