"""How alike two images are, once what their class or their set has in common is taken out."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from edgetta.data.axes import principal_axes
from edgetta.data.copies.neighbours import close_pairs, some_rows, unit
from edgetta.data.sets import LabelledSet
from edgetta.imaging.prefetch import prefetch
from edgetta.progress import progress

_FEATURE_AXES = 64
_FEATURE_COSINE = 0.4
_SIDE = 32  # of a thumbnail
_BOX_FILTER = 4  # Pillow's number for it
_BLUR = 1.0  # pixels of a thumbnail; what is smoother than this is lighting
_COMMON_PATTERNS = 32  # such as the edges of a part that shifts a little on its rig
_IMAGES_A_PATTERN = 20  # with fewer, the commonest pattern may be one image and its copies
_LEAST_CLASS = 10  # images; the mean of fewer may be that too
_CORRELATION = 0.2
_PAST_CHANCE = 5.0  # standard deviations; tiny or plain images often correlate by chance
_CHUNK = 2048  # pairs


class Likeness(NamedTuple):
    """Pairs of images whose features agree, and how well their thumbnails correlate."""

    pairs: np.ndarray  # (n, 2)
    whole: np.ndarray  # less the mean thumbnail
    own: np.ndarray  # less the set's commonest patterns too
    chance: float  # the value of `own` that unrelated images stay under


def fine_details(data: LabelledSet) -> np.ndarray:
    """(n, pixels): each image as a grey thumbnail, less a blurred copy of that."""
    steps = np.arange(_SIDE, dtype=np.float32)
    blur = np.exp(-0.5 * ((steps[:, None] - steps) / _BLUR) ** 2)
    blur /= blur.sum(axis=1, keepdims=True)
    details = np.empty((len(data), _SIDE * _SIDE), np.float16)

    def thumbnail(row: int) -> np.ndarray:
        grey = Image.fromarray(data.image(row)).convert("L")
        return np.asarray(grey.resize((_SIDE, _SIDE), _BOX_FILTER), np.float32)

    with progress("Looking for near copies", len(data)) as advance:
        for row, small in enumerate(prefetch(thumbnail, range(len(data)), lambda x: x.nbytes)):
            small -= small.mean()
            details[row] = unit((small - blur @ small @ blur.T).reshape(1, -1))
            advance(1)
    return details


def compare(features: np.ndarray, details: np.ndarray, labels: np.ndarray, same: bool) -> Likeness:
    """For images of the same class, or for those of different ones.

    A fine-tuned model gives a whole class like features, and a rig gives it like pixels, so within
    a class both are taken from the class's mean.
    """
    kinds, some = labels if same else np.zeros_like(labels), some_rows(len(labels))
    centred = features.astype(np.float32)
    centred -= _means(centred, kinds)[kinds]
    points = unit(centred @ _main_axes(centred[some], _FEATURE_AXES))
    pairs = close_pairs(points, _FEATURE_COSINE, labels, same)
    means = _means(details, kinds)
    count = min(_COMMON_PATTERNS, len(labels) // _IMAGES_A_PATTERN)
    patterns = _main_axes(details[some] - means[kinds[some]], count)

    def correlations(pairs: np.ndarray) -> np.ndarray:
        """(2, n): `whole` and `own`."""
        found = np.empty((2, len(pairs)), np.float32)
        for start in range(0, len(pairs), _CHUNK):
            sides = [details[rows] - means[kinds[rows]] for rows in pairs[start : start + _CHUNK].T]
            rests = [side - side @ patterns @ patterns.T for side in sides]
            for row, (first, second) in enumerate([sides, rests]):
                found[row, start : start + _CHUNK] = np.sum(unit(first) * unit(second), axis=1)
        return found

    unrelated = correlations(np.column_stack([some, np.roll(some, 1)]))[1]
    spread = 1.4826 * np.median(abs(unrelated - np.median(unrelated)))  # as a standard deviation
    whole, own = correlations(pairs)
    return Likeness(pairs, whole, own, max(_CORRELATION, _PAST_CHANCE * float(spread)))


def _means(rows: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Each kind's mean row; for a small kind, that of all."""
    counts = np.bincount(kinds)
    means = np.tile(rows.mean(axis=0, dtype=np.float64).astype(np.float32), (len(counts), 1))
    for kind, members in enumerate(np.split(np.argsort(kinds), np.cumsum(counts)[:-1])):
        if _LEAST_CLASS <= len(members) < len(rows):
            means[kind] = rows[members].mean(axis=0, dtype=np.float64)
    return means


def _main_axes(centred: np.ndarray, count: int) -> np.ndarray:
    """As columns."""
    return principal_axes(centred)[1][:count].T.astype(np.float32)
