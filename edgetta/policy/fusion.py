"""Fusing views into one distribution (Adaptive-TTA eq. 11 and 12), and temperatures."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

_LOG_FLOOR = -700.0  # just above the log of the smallest float64
BELOW_LIMIT = 1 - 1e-4  # at eq. 12's limit itself the top two classes tie


class Mix(NamedTuple):
    """What the views that have run say together, for each of n frames."""

    scores: np.ndarray  # (n, classes): log-probabilities, less each row's highest
    top: np.ndarray  # (n,): where that highest is
    kept_label_deficit: np.ndarray | None = None  # see `fuse`

    @staticmethod
    def of(scores: np.ndarray, deficit: np.ndarray | None = None) -> "Mix":
        """From logits or log-probabilities."""
        return Mix(scores - np.maximum.reduce(scores, 1, keepdims=True), scores.argmax(1), deficit)

    def take(self, rows: np.ndarray) -> "Mix":
        return Mix(*(None if each is None else each[rows] for each in self))  # type: ignore[arg-type]


def mix_looks(logits: np.ndarray, weights: Sequence[float], pool: str, keep_label: bool) -> Mix:
    """`fuse` for logits (n, looks, classes), which may stop short of the last weights."""
    weights = tuple(weights[: logits.shape[1]])
    if not any(weights[1:]):
        return Mix.of(logits[:, 0])
    if pool == "mean" or keep_label:
        return Mix.of(*fuse(log_softmax(logits), weights, pool, keep_label))
    shifted = logits - np.maximum.reduce(logits, 2, keepdims=True)  # the normalisers would cancel
    np.maximum(shifted, _LOG_FLOOR, out=shifted)
    return Mix.of(np.einsum("nvc,v->nc", shifted, _shares(weights)))


@lru_cache(maxsize=256)
def _shares(weights: tuple[float, ...]) -> np.ndarray:
    return np.array(weights, np.float32) / sum(weights)


def log_softmax(scores: np.ndarray) -> np.ndarray:
    """Log-probabilities along the last axis, as finite float64."""
    shifted = np.subtract(scores, scores.max(axis=-1, keepdims=True), dtype=np.float64)
    np.maximum(shifted, _LOG_FLOOR, out=shifted)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def label_limit(first: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The share of `others` (n, classes) that `first` can take before its label changes (eq. 12).

    Infinite where no share changes it. The mix is linear, so this holds for logs as well.
    """
    rows, label = np.arange(len(first)), first.argmax(axis=1)
    lead = first[rows, label, None] - first
    lag = others - others[rows, label, None]
    limits = np.divide(lead, lead + lag, out=np.full_like(lead, np.inf), where=lag > 0)
    limits[rows, label] = np.inf
    return np.where((lead == 0).sum(axis=1) > 1, 0.0, limits.min(axis=1))


def fuse(
    log_probs: np.ndarray, weights: Sequence[float], pool: str, keep_label: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Mix views (n, views, classes) into log-probabilities (n, classes).

    Also returns the deficit (n,): how far the first view's label would trail the leader's
    probability had `keep_label` not limited the mix. It is zero without `keep_label`.
    """
    shares = np.asarray(weights, np.float64)
    deficit = np.zeros(len(log_probs))
    if not shares[1:].any():
        return log_probs[:, 0], deficit
    shares = shares / shares.sum()
    values = log_probs if pool == "log" else np.exp(log_probs)
    mixed = np.einsum("nvc,v->nc", values, shares)
    if keep_label:
        first = values[:, 0]
        free = np.exp(log_softmax(mixed)) if pool == "log" else mixed
        deficit = free.max(axis=1) - free[np.arange(len(free)), log_probs[:, 0].argmax(axis=1)]
        # `mixed` lies on the line from view 0 to the others' mean, so limit the way to it.
        share = np.minimum(1, label_limit(first, mixed) * BELOW_LIMIT)[:, None]
        mixed = first + share * (mixed - first)
    if pool == "log":
        return log_softmax(mixed), deficit
    return np.log(np.maximum(mixed, np.exp(_LOG_FLOOR))), deficit


def temper(scores: np.ndarray, temperature: float | np.ndarray, label: np.ndarray) -> np.ndarray:
    """Float32 probabilities from `Mix.scores` at a temperature, whose argmax is still `label`."""
    probs = np.exp(scores / temperature, dtype=np.float32)
    probs /= np.add.reduce(probs, 1, keepdims=True)
    if (highest := probs.argmax(1)).tobytes() != label.tobytes():  # they differ by rounding alone
        tied = np.flatnonzero(highest != label)
        probs[tied, label[tied]] = np.nextafter(probs[tied].max(axis=1), np.float32(2))
    return probs
