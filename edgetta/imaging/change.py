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
_STILL, _RUN = 0.25, 16  # of the usual change: so many pixels in line that change less are still
_LEAST_MOVING, _MOST_MOVING = 0.12, 0.85  # of the pixels, for those to be judged alone too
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
    both = np.array([before, after], np.float32)
    moved = (np.maximum(before, after) - np.minimum(before, after)).max(axis=1)
    (old, new), parts = _sketches(both), _moving_parts(moved)
    amount, share = difference(old, new), parts.mean((1, 2))
    # A fixed background or a black bar adds its contrast, which hides that the object is another.
    if (some := (share > _LEAST_MOVING) & (share < _MOST_MOVING)).any():
        alone = difference(*_sketches_of_parts(both[:, some], parts[some]))
        amount[some] = np.maximum(amount[some], alone)
    return Change(amount, _has_new_spot(moved), new[:, -1] + _ROUNDING < old[:, -1] / 4)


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
    step, values = SIDE // _CELLS, samples.astype(np.float32, copy=False)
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


def _moving_parts(moved: np.ndarray) -> np.ndarray:
    """(regions, SIDE, SIDE): which pixels are not in a line that has stayed nearly still."""
    moved, runs = moved.astype(np.float32), SIDE // _RUN
    down = np.einsum("nrhw->nrw", moved.reshape(-1, runs, _RUN, SIDE)).repeat(_RUN, 1)
    across = np.einsum("nhrw->nhr", moved.reshape(-1, SIDE, runs, _RUN)).repeat(_RUN, 2)
    usual = np.sqrt(np.einsum("nhw,nhw->n", moved, moved)) / SIDE
    return np.minimum(down, across) > _STILL * _RUN * usual[:, None, None]


def _sketches_of_parts(both: np.ndarray, parts: np.ndarray) -> list[np.ndarray]:
    """`both` is (2, regions, 3, SIDE, SIDE). All else is given the parts' mean colour."""
    colour = np.einsum("tnchw,nhw->nc", both, parts) / (2 * parts.sum((1, 2), "f")[:, None])
    return _sketches(np.where(parts[:, None], both, colour[..., None, None]))


def _sketches(both: np.ndarray) -> list[np.ndarray]:
    return np.split(sketch(both.reshape(-1, *SAMPLES)), 2)


def _has_new_spot(moved: np.ndarray) -> np.ndarray:
    """Whether some pixels have moved far more than the others.

    Motion moves pixels by amounts of every size, so then a spot must stand far out. Noise moves
    them all about alike, and then a fainter or a larger one shows too.
    """
    ranked = np.sort(moved.reshape(len(moved), -1), kind="stable")
    p25, p75, p90, p95, most = ranked[:, _RANKS].T.astype(int)
    noise = 2 * p25 + 2
    return (
        (most > _LEAST_SPOT + 4 * p95)
        | ((p90 <= noise) & (most > _LEAST_SPOT + 2 * p90))
        | ((p75 <= noise) & (p95 > _LEAST_SPOT + 2 * p75))
    )
