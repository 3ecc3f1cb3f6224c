"""The table that tells views.cu what to make: a job for each view of each region."""

from functools import lru_cache
from typing import Any

import numpy as np

from edgetta.errors import EdgettaError
from edgetta.imaging.filters import SUPPORT, box_ends, down_first, filter_reach, uncropped_length
from edgetta.imaging.numbers import Number, math_for
from edgetta.imaging.views import Axis, Preprocessing, View, locate

SOURCE_BYTES = 112
_AXIS = np.dtype([("reals", "f8", 2), ("whole", "i4", 6)])
JOB = np.dtype(
    [
        ("source", f"V{SOURCE_BYTES}"),
        ("axes", _AXIS, 2),
        ("light", "f4", 2),
        *((name, "i2") for name in ("flip", "down_first", "resizes", "has_taps")),
        ("scratch", "i8"),
        *((name, "i4") for name in ("peak_job", "peak")),
    ]
)
_ARRAYS_FROM = 6  # regions; for fewer, plain numbers are faster than numpy
_MAX_WORDS = 2**31 - 2**24  # the kernels index a job's scratch memory with ints


def make_jobs(
    views: tuple[View, ...], preprocessing: Preprocessing, sizes: np.ndarray, capacity: int
) -> tuple[np.ndarray, int]:
    """Jobs (regions, views) for regions of these (width, height), and their scratch bytes.

    They will run `capacity` at a time, and each such batch counts its scratch memory from 0.
    Sources are left empty.
    """
    shapes, same_as, first_lit, template = _prepare(views)
    geometry: np.ndarray = np.empty((18, len(sizes), len(views)))
    for column, view in shapes:
        if len(sizes) < _ARRAYS_FROM:
            for row, (width, height) in enumerate(sizes.tolist()):
                geometry[:, row, column] = _geometry(view, preprocessing, width, height)
        else:
            for field, value in enumerate(_geometry(view, preprocessing, *sizes.T.astype(float))):
                geometry[field, :, column] = value
    if len(shapes) < len(views):
        geometry = geometry[..., same_as]
    if geometry.max() > _MAX_WORDS:
        width, height = sizes[geometry.max(axis=(0, 2)).argmax()]
        raise EdgettaError(
            f"A {width}x{height} frame is too long and thin for the GPU.",
            "Crop it or scale it down.",
        )
    jobs = np.frombuffer(bytearray(template * len(sizes)), JOB)
    geometry = geometry.reshape(18, -1)
    axes = geometry[:16].T.reshape(-1, 2, 8)
    jobs["axes"]["reals"], jobs["axes"]["whole"] = axes[..., :2], axes[..., 2:]
    jobs["down_first"] = geometry[16]
    resizer, batch_start, jobs["peak_job"] = _sharing(same_as, first_lit, len(sizes), capacity)
    own = (geometry[17].astype(np.int64) * 4 + 255 & ~255) * (resizer == np.arange(len(jobs)))
    ends = own.cumsum()
    starts = ends - own
    jobs["resizes"], jobs["scratch"] = own > 0, starts[resizer] - starts[batch_start]
    return jobs.reshape(len(sizes), -1), int((ends - starts[batch_start]).max())


@lru_cache(maxsize=256)
def _prepare(views: tuple[View, ...]) -> tuple[Any, tuple[int, ...], tuple[int, ...], bytes]:
    """What the views share: their distinct rectangles; for each view, the first with its rectangle
    and the first that needs the frame's peak (or -1); and one region's jobs with no geometry."""
    rectangles = [view.rectangle for view in views]
    same_as = tuple(map(rectangles.index, rectangles))
    lit = next((column for column, view in enumerate(views) if view.offset), -1)
    template = np.zeros(len(views), JOB)
    template["light"] = [(view.gain, view.offset) for view in views]
    template["flip"] = [view.flip for view in views]
    shapes = [(column, views[column]) for column in sorted(set(same_as))]
    return shapes, same_as, tuple(lit if view.offset else -1 for view in views), template.tobytes()


@lru_cache(maxsize=64)
def _sharing(
    same_as: tuple[int, ...], first_lit: tuple[int, ...], regions: int, capacity: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each job: the job that resizes for it, its batch's first job, and its `peak_job`.

    A job does the work itself where the one that it would share with ran in an earlier batch.
    """
    number = np.arange(regions * len(same_as))
    batch_start, region_start = number - number % capacity, number - number % len(same_as)
    resizer, finder = (region_start + np.tile(first, regions) for first in (same_as, first_lit))
    resizer, finder = (np.where(other >= batch_start, other, number) for other in (resizer, finder))
    return resizer, batch_start, np.where(np.tile(first_lit, regions) < 0, -1, finder - batch_start)


def _geometry(
    view: View, preprocessing: Preprocessing, width: Number, height: Number
) -> tuple[Number, ...]:
    """Both axes in the order of the passes, whether that is down first, and the scratch words."""
    xp, name = math_for(width), preprocessing.interpolation
    first, second = locate(view, preprocessing, width, height)
    down = down_first(preprocessing, width, height)
    if down is True or (down is not False and down.any()):
        first, second = (
            Axis(*(xp.where(down, b, a) for a, b in zip(*pair, strict=True)))
            for pair in ((first, second), (second, first))
        )
    first = _as_pillow_holds(first, name)
    taps = [2 * xp.ceil(SUPPORT[name] * xp.maximum(1.0, axis.step)) + 1 for axis in (first, second)]
    lines = xp.ceil(second.used * second.step) + taps[1] + 1
    words = first.used * (2 + taps[0] + lines) + second.used * (2 + taps[1])
    return *first, taps[0], *second, taps[1], down, words * (first.used * second.used > 0)


def _as_pillow_holds(axis: Axis, name: str) -> Axis:
    """The axis with its ends in float32, as in the box that the CPU gives Pillow.

    That decides which way exact halves round. Were both passes to differ from the CPU's in this, a
    pixel could be two grey levels off.
    """
    xp = math_for(axis.high)
    as_it_is = (axis.used == 0) | (uncropped_length(axis) > 0)
    if name in ("nearest", "box") or np.asarray(as_it_is).all():
        return axis
    reach = filter_reach(axis, name)
    start, stop = map(np.float32, box_ends(axis, reach))
    step = np.float64(stop - start) / xp.maximum(1, axis.used)
    return axis._replace(
        origin=xp.where(as_it_is, axis.origin, reach[0] + np.float64(start)),
        step=xp.where(as_it_is, axis.step, step),
        first=xp.where(as_it_is, axis.first, 0),
    )
