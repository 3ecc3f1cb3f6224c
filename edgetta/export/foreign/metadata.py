"""What an ONNX file's metadata states of its input and its classes."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgetta.data.labels import listed_labels, read_labels
from edgetta.errors import EdgettaError
from edgetta.export.settings import BYTES, multi_label_error
from edgetta.text import get_logger

log = get_logger(__name__)

_UNIT = {"mean": 0.0, "std": 1.0}
# The values of ONNX's own image metadata.
_RANGES = {
    "NominalRange_0_255": BYTES,
    "Normalized_0_1": _UNIT,
    "Normalized_1_1": {"mean": 0.5, "std": 0.5},
    "NominalRange_16_235": {"mean": -16 / 219, "std": 1 / 219},
}
_ORDERS = {"Rgb8": "rgb", "Bgr8": "bgr", "Gray8": "rgb"}
# Keys that can change the input, with each value that edgetta follows.
_UNDERSTOOD: dict[str, tuple[Any, ...]] = {
    "Image.NominalPixelRange": tuple(_RANGES),
    "Image.BitmapPixelFormat": tuple(_ORDERS),
    "Image.ColorSpaceGamma": ("SRGB",),
    "CustomVision.Preprocess.CropMethod": ("FullImageShorterSide", "NoCrop"),
    "CustomVision.Preprocess.ResizeMethod": ("ByShorterSideAlign32", "ByShorterSide", "Stretch"),
    "CustomVision.Preprocess.NormalizeMean": ([0, 0, 0], None),
    "CustomVision.Preprocess.NormalizeStd": ([1, 1, 1], None),
}


@dataclass
class Metadata:
    settings: dict[str, Any] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    channel_order: str | None = None


def read_metadata(path: Path, texts: Mapping[str, str]) -> Metadata:
    values = {key: _literal(text) for key, text in texts.items()}
    found = Metadata({"input_size": values.get("imgsz")})
    if isinstance(names := values.get("names"), dict | list):
        found.labels = listed_labels(names)
    if values.get("author") == "Ultralytics":
        found.settings |= _ultralytics_settings(path, values)
    found.settings |= _RANGES.get(texts.get("Image.NominalPixelRange", ""), {})
    found.channel_order = _ORDERS.get(texts.get("Image.BitmapPixelFormat", ""))
    if any(key.startswith("CustomVision.") for key in values):
        own = {key.removeprefix("CustomVision."): value for key, value in values.items()}
        _read_custom_vision(path, own, found)
    for key, allowed in _UNDERSTOOD.items():
        if key in values and values[key] not in allowed:
            log.warning(
                "%s states %s = %s, which edgetta does not understand. Check that the "
                "flags agree with it.",
                path.name,
                key,
                texts[key],
            )
    return found


def _ultralytics_settings(path: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    if (task := values.get("task", "classify")) != "classify":
        raise EdgettaError(
            f"{path} is for Ultralytics' task {task!r}, and edgetta takes classifiers.",
            "Give a -cls model.",
        )
    size = values.get("imgsz")
    mode = "squash" if isinstance(size, list) and size[0] != size[-1] else "center"
    return _UNIT | {"crop_pct": 1.0, "crop_mode": mode, "interpolation": "bilinear"}


def _read_custom_vision(path: Path, values: Mapping[str, Any], found: Metadata) -> None:
    method = str(values.get("Postprocess.Method", "ClassificationMultiClass"))
    if method.lower() == "classificationmultilabel":
        raise multi_label_error(f"{path} is for {method}")
    if not method.startswith("Classification"):
        raise EdgettaError(f"{path} is for {method}, and edgetta takes classifiers.")
    size = [values.get(f"Preprocess.Target{side}") for side in ("Height", "Width")]
    squashed = (
        values.get("Preprocess.ResizeMethod") == "Stretch"
        and values.get("Preprocess.CropMethod") != "FullImageShorterSide"
    )
    found.settings |= {
        "input_size": size if all(size) else None,
        "crop_pct": 1.0,
        "crop_mode": "squash" if squashed else "center",
    }
    if (beside := path.with_name("labels.txt")).is_file():  # its download has the two together
        found.labels = tuple(read_labels(beside))


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None if text == "null" else text
