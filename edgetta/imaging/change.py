"""Telling whether a region has changed, from about a thousand of its pixels."""

from typing import NamedTuple

import numpy as np

from edgetta.imaging.boxes import Regions
from edgetta.imaging.frames import Frame, yuv_to_rgb

SIDE = 32  # samples along each side of a region
SAMPLES = 3, SIDE, SIDE
_CELLS = 8  # along each side of a sketch
SKETCH = 3 * _CELLS**2 + 2  # numbers in one
_PER_CELL = (SIDE // _CELLS) ** 2
_SENSOR_NOISE = 4.0  # grey levels: smaller changes of a blank scene mean nothing
_MOST_OVER_CELLS = 1.4  # or a fine texture's contrast would hide a cut from one forest to another
_STILL = 0.02  # of the cells' mean squared change: a cell that changes less counts only in part
_LEAST_MOVED = 0.25  # of the cells, for those to be judged without the others
_LEAST_SPOT = 12  # grey levels by which a spot must stand out, however clean the camera is
_ROUNDING = 0.25  # a variance that whole grey levels give a flat picture
_RANKS = [int(share * (SIDE**2 - 1)) for share in (0.25, 0.75, 0.9, 0.95, 1)]
_PLACES = (np.arange(SIDE) + 0.5) / SIDE


class Change(NamedTuple):
    """How each of some regions differs from an earlier picture of it."""

    amount: np.ndarray  # over its contrast: about 1.5 for unrelated scenes
    has_spot: np.ndarray  # a part has changed while the rest stayed still
    has_faded: np.ndarray  # half of its contrast is gone, which in the dark is a small amount

    def is_over(self, amount: float) -> np.ndarray:
        return self.has_spot | self.has_faded | (self.amount > amount)

    def take(self, rows: np.ndarray) -> "Change":
        return Change(self.amount[rows], self.has_spot[rows], self.has_faded[rows])


def measure_change(before: np.ndarray, after: np.ndarray) -> Change:
    """Both are samples in RGB."""
    sketches = sketch(np.concatenate([before, after]))
    old, new = sketches[: len(before)], sketches[len(before) :]
    has_faded = new[:, -1] + _ROUNDING < old[:, -1] / 4
    amount = np.maximum(difference(old, new), _difference_where_moved(old, new))
    return Change(amount, _has_new_spot(before, after), has_faded)


def as_rgb(samples: np.ndarray, frame: Frame) -> np.ndarray:
    """So that a scene changes by the same amount in every colour format."""
    if not frame.yuv:
        return samples[:, ::-1] if frame.layout == "bgr" else samples
    luma, u, v = samples.swapaxes(0, 1)
    u, v = (v, u) if frame.layout == "nv21" else (u, v)
    return np.moveaxis(yuv_to_rgb(luma, u, v, frame.yuv), -1, 1)


def sample(regions: Regions) -> np.ndarray:
    """(regions, 3, SIDE, SIDE) pixels on a grid over each region of host frames, unconverted."""
    if regions.boxes is not None:
        return _sample(regions.frames[0], regions.boxes)
    return np.concatenate(
        [_sample(frame, np.array([[0, 0, frame.width, frame.height]])) for frame in regions.frames]
    )


def _sample(frame: Frame, boxes: np.ndarray) -> np.ndarray:
    places = (boxes[:, :2, None] + boxes[:, 2:, None] * _PLACES).astype(np.intp)
    xs, ys = frame.x + places[:, 0, None, :], frame.y + places[:, 1, :, None]
    pixels = frame.pixels if frame.pixels.ndim == 3 else frame.pixels[..., None]
    if frame.chroma is not None:
        planes = [pixels[ys, xs, 0], *(frame.chroma[ys // 2, xs // 2, at] for at in (0, 1))]
    elif frame.layout == "yuyv":
        planes = [pixels[ys, xs, 0], pixels[ys, xs & ~1, 1], pixels[ys, xs | 1, 1]]
    else:
        planes = [pixels[ys, xs, 0 if frame.layout == "gray" else at] for at in range(3)]
    return np.stack(planes, 1)


def sketch(samples: np.ndarray) -> np.ndarray:
    """A row for each region: its cells' means, the variance inside them, and the whole variance."""
    step, values = SIDE // _CELLS, samples.astype(np.float32)
    columns = sum(values[:, :, at::step] for at in range(step))
    means = np.reshape(columns, (len(samples), 3, -1, step)) @ np.full(step, 1 / _PER_CELL, "f")
    square = np.einsum("nchw,nchw->n", values, values) / (3 * SIDE**2)
    inside = np.maximum(0, square - (means**2).mean((1, 2)))
    whole = np.maximum(0, square - (means.mean(2) ** 2).mean(1))
    return np.column_stack([means.reshape(len(samples), -1), inside, whole])


def cell_means(sketches: np.ndarray) -> np.ndarray:
    """(regions, 3, cells)"""
    return sketches[:, :-2].reshape(len(sketches), 3, -1)


def difference(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """How much each pair of sketches differs, over their contrast.

    Sampling a fine texture at other places moves a cell's mean by chance, and that is taken off.
    Losing the texture, as under a covered lens, counts even if every mean stays.
    """
    moved = ((before[:, :-2] - after[:, :-2]) ** 2).mean(1)
    texture = (np.sqrt(before[:, -2]) - np.sqrt(after[:, -2])) ** 2
    inside, whole = (before[:, -2:] + after[:, -2:]).T / 2
    contrast = np.minimum(whole, _MOST_OVER_CELLS * np.abs(whole - inside)) + _SENSOR_NOISE**2
    return np.sqrt((np.maximum(0, moved - 2 * inside / _PER_CELL) + texture) / contrast)


def _difference_where_moved(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """As `difference`, without the cells that stayed still.

    A fixed background or a black bar would add its contrast, and hide that the object is another.
    """
    old, new = cell_means(before), cell_means(after)
    squares = ((old - new) ** 2).mean(1)
    moved = np.clip(squares / (_STILL * squares.mean(1, keepdims=True) + _ROUNDING), 1e-6, 1)
    weights, both = moved / moved.sum(1, keepdims=True), np.concatenate([old, new], axis=1)
    centred = both - np.einsum("npc,nc->np", both, weights)[..., None]
    variance = np.einsum("npc,npc,nc->n", centred, centred, weights) / both.shape[1]
    chance = (before[:, -2] + after[:, -2]) / _PER_CELL
    change = np.maximum(0, (squares * weights).sum(1) - chance)
    amount = np.sqrt(change / (_MOST_OVER_CELLS * variance + _SENSOR_NOISE**2))
    return np.where(moved.mean(1) > _LEAST_MOVED, amount, 0)


def _has_new_spot(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Whether some pixels have moved far more than the others.

    Motion moves pixels by amounts of every size, so then a spot must stand far out. Noise moves
    them all about alike, and then a fainter or a larger one shows too.
    """
    moved = (np.maximum(before, after) - np.minimum(before, after)).max(axis=1)
    ranked = np.sort(moved.reshape(len(moved), -1), kind="stable")
    p25, p75, p90, p95, most = ranked[:, _RANKS].T.astype(int)
    noise = 2 * p25 + 2
    return (
        (most > _LEAST_SPOT + 4 * p95)
        | ((p90 <= noise) & (most > _LEAST_SPOT + 2 * p90))
        | ((p75 <= noise) & (p95 > _LEAST_SPOT + 2 * p75))
    )
