"""Fusing views into one distribution (Adaptive-TTA eq. 11 and 12), and temperatures."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

_LOG_FLOOR = -700.0  # just above the log of the smallest float64
BELOW_LIMIT = 1 - 1e-4  # at eq. 12's limit itself the top two classes tie


class Mix(NamedTuple):
    """What the views that have run say together, for each of n frames."""

    scores: np.ndarray  # (n, classes): log-probabilities, less each row's highest
    top: np.ndarray  # (n,): where that highest is
    denial: np.ndarray | None = None  # see `fuse`

    @staticmethod
    def of(scores: np.ndarray, denial: np.ndarray | None = None) -> "Mix":
        """From logits or log-probabilities."""
        return Mix(scores - np.maximum.reduce(scores, 1, keepdims=True), scores.argmax(1), denial)

    def take(self, rows: np.ndarray) -> "Mix":
        return Mix(
            self.scores[rows], self.top[rows], None if self.denial is None else self.denial[rows]
        )


def mixer(weights: Sequence[float], pool: str, keep_label: bool) -> Callable[[np.ndarray], Mix]:
    """`fuse` for logits (n, views, classes), without the steps that these settings do not need."""
    shares = (np.array(weights) / sum(weights)).astype(np.float32)

    def first_view(logits: np.ndarray) -> Mix:
        return Mix.of(logits[:, 0])

    def mean_of_logs(logits: np.ndarray) -> Mix:  # each view's normaliser would cancel in the end
        shifted = logits - np.maximum.reduce(logits, 2, keepdims=True)
        return Mix.of(np.einsum("nvc,v->nc", np.maximum(shifted, _LOG_FLOOR, out=shifted), shares))

    def in_full(logits: np.ndarray) -> Mix:
        return Mix.of(*fuse(log_softmax(logits), weights, pool, keep_label))

    if not any(weights[1:]):
        return first_view
    return mean_of_logs if pool == "log" and not keep_label else in_full


@lru_cache(maxsize=256)
def row_numbers(count: int) -> np.ndarray:
    """`np.arange(count)`, made once. Do not change it."""
    return np.arange(count)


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

    Also returns the denial (n,): how far the first view's label would trail the leader's
    probability had `keep_label` not limited the mix. It is zero without `keep_label`.
    """
    shares = np.asarray(weights, np.float64)
    denial = np.zeros(len(log_probs))
    if not shares[1:].any():
        return log_probs[:, 0], denial
    shares = shares / shares.sum()
    values = log_probs if pool == "log" else np.exp(log_probs)
    mixed = np.einsum("nvc,v->nc", values, shares)
    if keep_label:
        first = values[:, 0]
        free = np.exp(log_softmax(mixed)) if pool == "log" else mixed
        denial = free.max(axis=1) - free[np.arange(len(free)), log_probs[:, 0].argmax(axis=1)]
        # `mixed` lies on the line from view 0 to the others' mean, so limit the way to it.
        share = np.minimum(1, label_limit(first, mixed) * BELOW_LIMIT)[:, None]
        mixed = first + share * (mixed - first)
    if pool == "log":
        return log_softmax(mixed), denial
    return np.log(np.maximum(mixed, np.exp(_LOG_FLOOR))), denial


def temper(scores: np.ndarray, temperature: float | np.ndarray, label: np.ndarray) -> np.ndarray:
    """Float32 probabilities from `Mix.scores` at a temperature, whose argmax is still `label`."""
    probs = np.exp(scores / temperature, dtype=np.float32)
    probs /= np.add.reduce(probs, 1, keepdims=True)
    if (highest := probs.argmax(1)).tobytes() != label.tobytes():  # they differ by rounding alone
        tied = np.flatnonzero(highest != label)
        probs[tied, label[tied]] = np.nextafter(probs[tied].max(axis=1), np.float32(2))
    return probs
