"""Figures that tell a blank, blurred, noisy or saturated view from a usable one."""

import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from edgetta.imaging.views import Preprocessing, View, locate

QUALITY = ("contrast", "sharpness", "clipped", "brightness")
"""The spread of grey levels; the mean size of their Laplacian, over that; the share of pixels
that are black or white; and the mean grey level."""
CLIPPED_FROM = 123  # grey levels from the middle one
SUMS = 4  # of grey, its square, the Laplacian's size and clipped pixels


class Inspect(IntEnum):
    """What a backend gives after each view's logits."""

    NOTHING = 0
    QUALITY = 1
    FEATURES = 2
    FEATURES_AND_QUALITY = QUALITY | FEATURES

    def __init__(self, bits: int) -> None:
        self.has_quality, self.has_features = bool(bits & 1), bool(bits & 2)


def sampling(height: int, width: int) -> tuple[int, int]:
    """The step between the rows that are read, and the distance to a pixel's four neighbours."""
    return max(1, height // 56), max(1, min(height, width) // 112)


def measure_quality(inputs: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """`QUALITY` of each of the model's inputs. views.cu's `column_sums` agrees."""
    height, width = inputs.shape[2:]
    step, reach = sampling(height, width)
    weights = np.array(preprocessing.std, np.float32) * (255 / 3)
    rows = np.arange(0, height, step)
    above, grey, below = (
        np.einsum("nchw,c->nhw", inputs.take(rows + shift, 2, mode="clip"), weights)
        + np.float32(255 * np.mean(preprocessing.mean))
        for shift in (-reach, 0, reach)
    )
    left, right = (grey.take(np.arange(width) + shift, 2, mode="clip") for shift in (-reach, reach))
    parts = (
        grey,
        grey * grey,
        abs(above + below + left + right - 4 * grey),
        abs(grey - 127.5) > CLIPPED_FROM,
    )
    return quality_of(np.stack([part.sum((1, 2), float) for part in parts], 1), height, width)


def quality_of(sums: np.ndarray, height: int, width: int) -> np.ndarray:
    mean, square, laplacian, clipped = sums.T / (
        width * math.ceil(height / sampling(height, width)[0])
    )
    contrast = np.sqrt(np.maximum(0, square - mean**2))
    return np.stack([contrast, laplacian / (contrast + 1), clipped, mean], 1).astype(np.float32)


def without_padding(
    quality: np.ndarray, views: Sequence[View], preprocessing: Preprocessing, sizes: np.ndarray
) -> np.ndarray:
    """(n, views, 2): the contrast and the clipped share of the frames' own pixels in each view.

    Padding would lend a blank frame contrast. `sizes` holds each frame's width and height.
    """
    height, width = preprocessing.size
    rows, shares = np.arange(0, height, sampling(height, width)[0])[:, None], []
    for view in views:
        across, down = locate(view, preprocessing, *sizes.T.astype(float))
        own_rows = (rows >= down.skip) & (rows < down.skip + down.used)
        shares.append(own_rows.mean(axis=0) * across.used / width)
    own, fill = np.stack(shares, 1), float(np.mean(preprocessing.fill or 0))
    contrast, _, clipped, mean = np.moveaxis(quality.astype(float), 2, 0)
    offset, square = np.array([mean - fill, contrast**2 + (mean - fill) ** 2]) / np.maximum(
        own, 1e-9
    )
    clipped = (clipped - (1 - own) * (abs(fill - 127.5) > CLIPPED_FROM)) / np.maximum(own, 1e-9)
    return np.stack([np.sqrt(np.maximum(0, square - offset**2)), clipped], 2).astype(np.float32)
