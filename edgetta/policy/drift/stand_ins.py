"""What the drift alarm watches where a model's features are not known.

Its logits stand in for them, with the picture's contrast, sharpness, brightness and colours.
"""

import math

import numpy as np

from edgetta.imaging.change import cell_means
from edgetta.imaging.quality import Inspect
from edgetta.policy.drift.reference import contrast_and_sharpness

_MOST_LOGITS = 1024  # that stand in for features, which bounds the reference's size
_USUAL_QUALITY = np.log([40, 0.5], dtype=np.float32)  # contrast and sharpness
_USUAL_BRIGHTNESS, _USUAL_SATURATION = 120, 12  # grey levels
_DARK = 8  # grey levels, under which a colour is mostly noise
_PICTURE_WEIGHT, _TINT_WEIGHT = 2, 8  # against all the logits together
_LENGTH = 25  # well over that of the stand-ins, so that their size still shows at unit length


def needed_outputs(has_features: bool) -> Inspect:
    return Inspect.FEATURES_AND_QUALITY if has_features else Inspect.QUALITY


def stand_ins(logits: np.ndarray, quality: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """For a model's features. Each argument has a row for each frame."""
    cells = cell_means(sketches)
    some = logits[:, :: -(-logits.shape[1] // _MOST_LOGITS)]
    channels = np.log((cells.mean(axis=2) + _DARK) / _USUAL_BRIGHTNESS)
    brightness = channels.mean(axis=1, keepdims=True)
    saturation = np.log((cells.std(axis=1).mean(axis=1, keepdims=True) + 1) / _USUAL_SATURATION)
    parts = (
        (some - some.mean(axis=1, keepdims=True)) / math.sqrt(some.shape[1]),
        _PICTURE_WEIGHT * (contrast_and_sharpness(quality) - _USUAL_QUALITY),
        np.full((len(some), 1), _LENGTH, np.float32),
        _PICTURE_WEIGHT * np.hstack([brightness, saturation]),
        _TINT_WEIGHT * (channels - brightness),
    )
    return np.hstack(parts)
