"""Checking what callers pass in."""

import itertools
import math
import operator
from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from edgetta.errors import EdgettaError
from edgetta.imaging.boxes import Regions, detections_in, empty_box_error, read_boxes, to_pixels
from edgetta.imaging.depth import PixelRange, is_16_bit, to_bytes
from edgetta.imaging.files import decode_pil, read_image
from edgetta.imaging.frames import Frame, describe_array, is_yuv
from edgetta.imaging.prefetch import pooled, prefetch
from edgetta.imaging.tensors import as_array
from edgetta.imaging.views import CropMode, check_fit
from edgetta.runtime.models import LoadedModels
from edgetta.runtime.turns import Turns

_MAX_PAD = 5
_POOLED = 20  # frames whose views share batches


def is_file(source: Any) -> bool:
    return isinstance(source, (str, PathLike))


def to_frame(
    source: Any, color: str, stream: int | None = None, pixel_range: PixelRange | None = None
) -> Frame:
    """`color` describes arrays alone: files and PIL images know their own."""
    if (array := as_array(source, stream)) is not None:
        if pixel_range and is_16_bit(array) and not is_yuv(color):
            array = to_bytes(np.asarray(array), pixel_range, "The frame")
        return describe_array(array, color)
    if isinstance(source, tuple | list) and len(source) == 2:
        luma, chroma = (as_array(plane, stream) for plane in source)
        if luma is not None and isinstance(chroma, type(luma)):
            return describe_array(luma, color, chroma)
    if is_file(source):
        return describe_array(read_image(Path(source), pixel_range))
    if isinstance(source, Image.Image):
        return describe_array(to_bytes(decode_pil(source), pixel_range, "The image"))
    raise EdgettaError(
        "A frame must be a uint8 array or tensor, a PIL image, a path or NV12's two planes, "
        f"not {type(source).__name__}.",
        "Did the camera or cv2.imread fail?" if source is None else "",
    )


class InputReader:
    """Turns a caller's frames and boxes into regions, as one policy of one bundle takes them."""

    def __init__(self, models: LoadedModels, policy_fit: CropMode | None, turns: Turns) -> None:
        self._backend, self._turns = models.main, turns
        self._pixel_range = models.bundle.manifest.pixel_range
        self._frame_fit, self._box_fit = policy_fit, models.fit_for(policy_fit, are_boxes=True)

    def one(
        self, source: Any, color: str, roi: Any, box_format: str, pad: float, fit: str | None
    ) -> Regions:
        """The whole frame, or its box `roi`."""
        if roi is None:
            return Regions([self._frame(source, color)], None, check_fit(fit) or self._frame_fit)
        rois = [roi] if detections_in(roi) is None else roi
        regions, _, count = self.boxes(source, color, rois, box_format, pad, fit, False, "roi")
        if count != 1:
            raise EdgettaError(f"roi holds {count} boxes.", "Give them to predict_batch as rois.")
        return regions

    def boxes(
        self,
        source: Any,
        color: str,
        rois: Any,
        box_format: str | None,
        pad: float,
        fit: str | None,
        skip: bool,
        name: str = "rois[{}]",
    ) -> tuple[Regions, Sequence[int], int]:
        """The boxes that cover a pixel, their places in `rois`, and the length of `rois`."""
        if not (isinstance(pad, Real) and 0 <= float(pad) <= _MAX_PAD):
            raise EdgettaError(f"pad is {pad!r}.", "Give a share of the box's side, such as 0.1.")
        frame, mode = self._frame(source, color), check_fit(fit) or self._box_fit
        given, box_format = read_boxes(rois, box_format, name)
        boxes = to_pixels(given, box_format, pad, frame)
        if boxes[:, 2:].min(initial=1) > 0:
            return Regions([frame], boxes, mode), range(len(boxes)), len(boxes)
        covering = boxes[:, 2:].min(axis=1) > 0
        if not skip:
            index = covering.argmin()
            raise empty_box_error(name.format(index), given[index], box_format, frame)
        places = np.flatnonzero(covering).tolist()
        return Regions([frame], boxes[covering], mode), places, len(boxes)

    def pools(
        self, sources: Iterator[Any], color: str, fit: str | None, whole: bool
    ) -> Generator[Regions, None, None]:
        """Many frames, a few at a time. With `whole`, as many at a time as memory allows."""

        def described(source: Any) -> tuple[Frame, int]:
            frame = self._frame(source, color)
            ours = frame.pixels is not source  # decoded here, so this queue alone keeps it
            return frame, frame.width * frame.height * 3 if ours or not whole else 0

        mode, first = check_fit(fit) or self._frame_fit, list(islice(sources, 1))
        sources, size = itertools.chain(first, sources), operator.itemgetter(1)
        decodes = any(map(is_file, first))
        frames = prefetch(described, sources, size) if decodes else map(described, sources)
        for pool in pooled(frames, math.inf if whole else _POOLED, size):
            yield Regions([frame for frame, _ in pool], None, mode)

    def _frame(self, source: Any, color: str) -> Frame:
        if isinstance(source, np.ndarray) and not self._pixel_range:
            return describe_array(source, color)
        first = source[0] if isinstance(source, tuple | list) and source else source
        if isinstance(first, np.ndarray) or not hasattr(first, "__dlpack__"):
            return to_frame(source, color, None, self._pixel_range)
        # A tensor's library is handed our CUDA stream, which `close` must not destroy meanwhile.
        return self._turns.run(
            lambda: to_frame(source, color, self._backend.stream, self._pixel_range)
        )


def iterate(values: Any, name: str) -> Iterator[Any]:
    try:
        return iter(values)
    except TypeError:
        raise EdgettaError(f"{name} must be a sequence, not {type(values).__name__}.") from None


def limit(name: str, value: float | None, least: float) -> float:
    """An optional upper limit; infinite when there is none."""
    if value is None:
        return math.inf
    if not isinstance(value, Real) or not value >= least:
        raise EdgettaError(f"{name} must be a number of at least {least:g}, not {value!r}.")
    return float(value)
