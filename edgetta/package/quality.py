"""`imaging.quality` and `Policy.usable` as nodes, for one frame."""

from collections.abc import Sequence

import numpy as np

from edgetta.imaging.filters import Reach
from edgetta.imaging.quality import CLIPPED_FROM, sampling
from edgetta.imaging.views import Preprocessing
from edgetta.package.scope import Value, integers
from edgetta.policy.schema import Usable

_UNIT = 64  # grey levels. In these, FP16 holds both the square of one level and a row's sum.


def measure_quality(image: Value, settings: Preprocessing, kept: Sequence[Reach] = ()) -> Value:
    """(1, 3): the contrast, the sharpness and the clipped share of one of the model's inputs.

    With `kept`, only those rows and columns count.
    """
    (height, width), (step, reach) = settings.size, sampling(*settings.size)
    weights = (255 / 3 / _UNIT * np.array(settings.std))[:, None, None]
    whole = (image * weights).sum(1) + (255 * np.mean(settings.mean) - 127.5) / _UNIT  # 0 is grey
    rows, columns = np.arange(0, height, step), np.arange(width)
    if kept:
        rows, columns = (
            at[(at >= a) & (at < b)] for at, (a, b) in zip((rows, columns), kept, strict=True)
        )
    above, grey, below = (
        whole.take((rows + by).clip(0, height - 1), 2) for by in (-reach, 0, reach)
    )
    left, right = (grey.take((columns + by).clip(0, width - 1), 3) for by in (-reach, reach))
    if len(columns) < width:
        above, grey, below = (each.take(columns, 3) for each in (above, grey, below))
    spread = grey - _mean(grey)
    contrast = _mean(spread * spread).op("Sqrt") * _UNIT
    edges = _mean((above + below + left + right - grey * 4).op("Abs")) * _UNIT
    clipped = _mean((grey.op("Abs") > CLIPPED_FROM / _UNIT).as_float())
    return image.writer.join([contrast, edges / (contrast + 1), clipped], 3).reshape(1, 3)


def is_usable(
    usable: Usable, images: Value, logits: Value, settings: Preprocessing, kept: Sequence[Reach]
) -> Value:
    """Whether a batch's first view is neither blank nor saturated, inside its padding."""
    quality = measure_quality(images.take(integers(0)), settings, kept)
    contrast, clipped = quality.take(integers(0), 1), quality.take(integers(2), 1)
    detail = contrast - contrast * clipped
    flat = (contrast < usable.least_contrast).op("Or", detail < usable.least_detail)
    if usable.blank_classes:
        flat = flat.op("And", logits.take(integers(*usable.blank_classes), 1).max() < logits.max())
    return flat.op("Or", clipped > usable.most_clipped).op("Not")


def _mean(pixels: Value) -> Value:
    """One axis at a time, since a sum over the whole image would overflow FP16."""
    return pixels.mean(2).mean(3)
