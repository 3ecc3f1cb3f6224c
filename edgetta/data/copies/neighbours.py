"""Which rows of a large array point the same way, without comparing every pair."""

from collections.abc import Iterator

import numpy as np

_NEAREST = 10  # kept for each row
_ALL_PAIRS_UP_TO = 4096  # rows
_LEAF = 512  # rows that are all compared with each other
_TREES = 20
_SAMPLED = 4096  # rows that axes are fitted to


def unit(rows: np.ndarray) -> np.ndarray:
    """Rows of length 1, or of about 0 where they are about 0."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-6))


def some_rows(count: int) -> np.ndarray:
    """Enough rows to fit axes to."""
    return np.random.default_rng(0).permutation(count)[:_SAMPLED]


def close_pairs(points: np.ndarray, least: float, kinds: np.ndarray, same: bool) -> np.ndarray:
    """(pairs, 2): each unit row with its nearest few, where their cosine is over `least`.

    Only rows whose `kinds` are the same are paired, or only those whose `kinds` are not.
    """
    nearest = np.full((len(points), _NEAREST), -1)
    closeness = np.full(nearest.shape, least, np.float32)
    places = np.full(len(points) + 1, -1)  # in the leaf at hand; the last is for no row
    for rows in _leaves(points):
        cosines = points[rows] @ points[rows].T
        cosines[(kinds[rows, None] == kinds[rows]) != same] = -1
        np.fill_diagonal(cosines, -1)
        places[rows] = np.arange(len(rows))
        known, places[rows] = places[nearest[rows]], -1
        cosines[np.nonzero(known >= 0)[0], known[known >= 0]] = -1
        better = cosines.max(axis=1) > closeness[rows].min(axis=1)
        at = rows[better]
        values = np.hstack([closeness[at], cosines[better]])
        best = np.argpartition(values, -_NEAREST, axis=1)[:, -_NEAREST:]
        kept = np.take_along_axis(nearest[at], best.clip(max=_NEAREST - 1), axis=1)
        nearest[at] = np.where(best < _NEAREST, kept, rows[(best - _NEAREST).clip(0)])
        closeness[at] = np.take_along_axis(values, best, axis=1)
    pairs = np.column_stack([np.nonzero(nearest >= 0)[0], nearest[nearest >= 0]])
    return np.unique(np.sort(pairs, axis=1), axis=0) if len(pairs) else pairs


def _leaves(points: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of rows, such that two close rows very likely share one: random projection trees."""
    everything, random = np.arange(len(points)), np.random.default_rng(0)
    if len(points) <= _ALL_PAIRS_UP_TO:
        yield everything
        return
    waiting = [everything] * _TREES
    while waiting:
        if len(rows := waiting.pop()) <= _LEAF:
            yield rows
        else:
            first, second = points[random.choice(rows, 2, replace=False)]
            waiting += np.array_split(rows[np.argsort(points[rows] @ (first - second))], 2)
