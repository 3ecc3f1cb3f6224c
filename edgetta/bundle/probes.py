"""A model's probe images at each of its sizes, and the names of their stored logits."""

import numpy as np

from edgetta.bundle.manifest import Precision
from edgetta.imaging.resample import normalise
from edgetta.imaging.views import Preprocessing, Size

_AT_OTHER_SIZES = 4  # images


def probe_inputs(images: np.ndarray, preprocessing: Preprocessing, size: Size | None) -> np.ndarray:
    """The model's input. Other sizes pick whole pixels, so that no library's rounding matters."""
    if size:
        rows, columns = (
            np.arange(new) * old // new for new, old in zip(size, preprocessing.size, strict=True)
        )
        images = images[:_AT_OTHER_SIZES, rows][:, :, columns]
    return normalise(images, preprocessing)


def logits_name(precision: Precision, size: Size | None) -> str:
    return "logits" + "_int8" * (precision == "int8") + (f"_{size[0]}x{size[1]}" if size else "")
