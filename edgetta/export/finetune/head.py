"""Fitting a linear head, with the penalty that held-out images favour."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from edgetta.data.axes import principal_axes
from edgetta.data.folds import FOLDS, deal
from edgetta.policy.fusion import log_softmax
from edgetta.progress import progress
from edgetta.replay.logistic import cross_entropy, solve

_STRENGTHS = 10.0 ** np.arange(2, -6.1, -0.5)
"""Penalties on the mean loss, for features of unit mean variance, strongest first."""
_FEATURES_PER_STRENGTH = 40  # a penalty that is any stronger, and over 1, leaves nothing to learn
_UNTESTED_STRENGTH = 0.01
_TEMPERATURES = 2.0 ** np.arange(0, 3.01, 0.125)
"""A weaker penalty often ranks images better, but is too sure. Dividing the logits mends that."""
_MOST_WORK = 400_000
"""Images times classes times folds. A set that is larger gets fewer folds: one says enough."""


class Head(NamedTuple):
    weight: np.ndarray  # (classes, features)
    bias: np.ndarray


@dataclass(frozen=True)
class HeldOut:
    """What heads made of images that had no part in fitting them."""

    rows: np.ndarray
    guesses: np.ndarray  # their labels
    losses: np.ndarray  # the cross-entropy of each


class HeadTrial:
    """Some features, tried on folds. Making one sets `strength`, `temperature` and `held_out`.

    Images with the same entry in `groups` are held out together. `widths` splits the features into
    parts of different kinds, which are each scaled to the same total variance.
    """

    def __init__(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        classes: int,
        groups: np.ndarray | None = None,
        widths: Sequence[int] = (),
    ) -> None:
        self._labels = labels
        self._mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
        x = features.astype(np.float32) - self._mean
        self._scales = _scales(x, widths or [x.shape[1]])
        x /= self._scales
        # On principal axes the penalty is unchanged, and a diagonal preconditioner is a good one.
        squares, axes = principal_axes(x)
        self._axes, self._variances = axes.T, np.append(squares / len(x), 1)
        self._x = np.column_stack([x @ self._axes.astype(np.float32), np.ones(len(x), np.float32)])
        self._start = np.zeros((self._x.shape[1], classes))
        self.strength, self.temperature = _UNTESTED_STRENGTH, 1.0
        self.held_out = HeldOut(labels[:0], labels[:0], np.empty(0))
        if folds := _folds(np.arange(len(x)) if groups is None else groups, labels, classes):
            self._choose_strength(folds)

    def fit(self) -> Head:
        """Fit all the images to convergence."""
        with progress("Fitting the head"):
            best = self._solve(slice(None), self.strength, self._start, tolerance=1e-7)
        best /= self.temperature
        weight = (self._axes @ best[:-1]).T / self._scales
        return Head(weight.astype(np.float32), (best[-1] - weight @ self._mean).astype(np.float32))

    def _choose_strength(self, folds: list[tuple[np.ndarray, np.ndarray]]) -> None:
        rows = np.concatenate([held for _, held in folds])
        fits, lowest = [self._start] * len(folds), math.inf
        strongest = max(1, len(self._mean) / _FEATURES_PER_STRENGTH)
        with progress("Trying the head on held-out images") as advance:
            for strength in _STRENGTHS[strongest >= _STRENGTHS].tolist():
                logits = []
                for at, (kept, held) in enumerate(folds):
                    fits[at] = self._solve(kept, strength, fits[at], tolerance=1e-5)
                    logits.append(self._x[held] @ fits[at].astype(np.float32))
                    advance(1)
                scores = np.concatenate(logits)
                temperature, losses = _softened(scores, self._labels[rows])
                if losses.mean() > lowest - 1e-3:
                    break
                self._start, lowest = fits[0], losses.mean()
                self.strength, self.temperature = strength, temperature
                self.held_out = HeldOut(rows, scores.argmax(axis=1), losses)

    def _solve(
        self, rows: np.ndarray | slice, strength: float, start: np.ndarray, tolerance: float
    ) -> np.ndarray:
        """Weights (axes + 1, classes). The last row is the bias, and has no penalty."""
        penalties = np.append(np.full(len(start) - 1, strength), 0)[:, None]
        loss = partial(cross_entropy, self._labels[rows])
        return solve(self._x[rows], loss, self._variances, penalties, start, tolerance)


def _scales(centred: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    parts = np.split(centred, np.cumsum(widths)[:-1], axis=1)
    spreads = [math.sqrt(np.mean(np.square(part), dtype=np.float64)) or 1.0 for part in parts]
    return np.repeat(spreads * np.sqrt(np.array(widths) / np.mean(widths)), widths).astype(
        np.float32
    )


def _softened(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """The temperature with the least loss, and each row's loss at it."""
    best = 1.0, np.full(len(labels), math.inf)
    for temperature in _TEMPERATURES.tolist():
        losses = -log_softmax(logits / temperature)[np.arange(len(labels)), labels]
        if losses.mean() >= best[1].mean():
            break
        best = temperature, losses
    return best


def _folds(
    groups: np.ndarray, labels: np.ndarray, classes: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each fold's rows to fit on, and those to hold out."""
    part, folds = deal(groups, labels, [1 / FOLDS] * FOLDS), []
    for at in range(min(FOLDS, max(1, _MOST_WORK // (len(labels) * classes)))):
        held = (part == at) & np.isin(labels, labels[part != at])  # else it cannot be learnt
        if held.any():
            folds.append((np.flatnonzero(~held), np.flatnonzero(held)))
    return folds
