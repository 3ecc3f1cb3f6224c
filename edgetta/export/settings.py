"""Settling each preprocessing setting, and remembering where it came from."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from edgetta.errors import EdgettaError
from edgetta.export.result import Row
from edgetta.imaging.depth import PixelRange
from edgetta.imaging.views import MAX_INPUT_SIDE, Preprocessing
from edgetta.options.export import ExportOptions
from edgetta.options.flags import flag_name
from edgetta.text import get_logger, some

log = get_logger(__name__)

NAMES = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")

Layer = tuple[str, Mapping[str, Any]]
"""An origin, and the settings that it states."""


class Doubt(NamedTuple):
    """Something in a file that may bear on a setting, and so must not be passed over."""

    setting: str
    text: str  # as the file has it
    value: Any = None  # what the setting would then be, if that is known


IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
BYTES: dict[str, Any] = {"mean": (0.0,) * 3, "std": (1 / 255,) * 3}
LUMA = (0.299, 0.587, 0.114)
"""How much of red, green and blue is in grey, for Pillow and OpenCV alike."""


_DEFAULTS = {"crop_pct": 1.0, "crop_mode": "center", "interpolation": "bilinear"}
_EXAMPLES = {
    "input_size": "--input-size N",
    "mean": "--mean R G B",
    "std": "--std R G B",
    "crop_pct": "--crop-pct SHARE",
    "crop_mode": "--crop-mode center, squash or border",
    "interpolation": "--interpolation NAME",
    "channel_order": "--channel-order rgb or bgr",
}


def parse_size(
    size: str | int | Sequence[int], name: str = "--input-size", most: int = MAX_INPUT_SIDE
) -> tuple[int, int, int]:
    """Channels, height and width from N, "HxW", (H, W) or timm's (channels, H, W)."""
    text = size
    if isinstance(size, tuple | list):
        text = "x".join(map(str, size[1:] if len(size) == 3 and size[0] in (1, 3) else size))
    found = re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", str(text).strip().lower())
    height, width = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not (0 < height <= most and 0 < width <= most):
        raise EdgettaError(
            f"{name} is {size!r}.",
            f"Give N or HxW, such as 224 or 192x256, with sides from 1 to {most}.",
        )
    return 3, height, width


def crop_fraction(crop: int, resize: int) -> float:
    """A short crop_pct for which timm's floor(crop / crop_pct) is `resize`."""
    return crop * 100_000 // resize / 100_000


def resolve(options: ExportOptions, layers: Sequence[Layer]) -> tuple[Preprocessing, list[Row]]:
    """Each setting from its flag, else from the first layer that states it."""
    flags = {name: getattr(options, name) for name in NAMES}
    chosen: dict[str, tuple[Any, str]] = {}
    for origin, settings in [("", flags), *layers, ("default", _DEFAULTS)]:
        for name in NAMES:
            if name not in chosen and (value := settings.get(name)) is not None:
                if name == "input_size":
                    value = parse_size(
                        value, f"The input size in {origin}" if origin else flag_name(name)
                    )
                elif name in ("mean", "std"):  # it may be an array, or one number for all three
                    values = np.ravel(np.array(value, object)).tolist()
                    values = [each.item() if hasattr(each, "item") else each for each in values]
                    value = values * 3 if len(values) == 1 else values
                chosen[name] = value, origin or flag_name(name)
    if missing := [_EXAMPLES[name] for name in NAMES if name not in chosen]:
        raise EdgettaError(
            f"{options.model_name} does not say how its input is prepared, and a guess would give "
            "wrong answers silently.",
            f"Add {' '.join(missing)}, as in training (for pixels in [0, 1]).",
        )
    try:
        preprocessing = msgspec.convert({name: chosen[name][0] for name in NAMES}, Preprocessing)
    except msgspec.ValidationError as error:
        name = next(name for name in NAMES if f"$.{name}" in str(error))
        value, origin = chosen[name]
        raise EdgettaError(
            f"{name} is {value} (from {origin}): {str(error).partition(' - at ')[0]}.",
            f"Give a valid {flag_name(name)}.",
        ) from error
    _check_normalisation(preprocessing)
    rows = [(name, as_typed(name, getattr(preprocessing, name)), chosen[name][1]) for name in NAMES]
    return preprocessing, rows


def check_doubts(
    options: ExportOptions,
    doubts: Sequence[Doubt],
    preprocessing: Preprocessing,
    channel_order: str | None,
    source: object,
) -> None:
    """Fail unless each doubt agrees with the value in use, or a flag says what that is."""
    used = msgspec.structs.asdict(preprocessing)
    used |= {"input_size": preprocessing.size, "channel_order": channel_order or "rgb"}

    def is_settled(doubt: Doubt) -> bool:
        if getattr(options, doubt.setting) is not None or doubt.value == used[doubt.setting]:
            return True
        is_numeric = not isinstance(doubt.value, str | None)
        return is_numeric and np.allclose(doubt.value, used[doubt.setting], rtol=0, atol=1e-3)

    if unsettled := [doubt for doubt in doubts if not is_settled(doubt)]:
        settings = dict.fromkeys(doubt.setting for doubt in unsettled)
        texts = dict.fromkeys(doubt.text for doubt in doubts if doubt.setting in settings)
        raise EdgettaError(
            f"{source} states {some(list(texts))}, from which edgetta cannot tell the model's "
            f"{' and '.join(settings)}.",
            f"Add {' '.join(_EXAMPLES[name] for name in settings)}, as in training.",
        )


def assumed_settings(rows: Sequence[Row], layers: Sequence[Layer] = ()) -> frozenset[str]:
    """Those that came from the defaults, or from `layers` that describe other weights."""
    origins = {"default", *(origin for origin, _ in layers)}
    return frozenset(name for name, _, origin in rows if name in NAMES and origin in origins)


def for_grey(
    options: ExportOptions, preprocessing: Preprocessing, rows: list[Row]
) -> tuple[Preprocessing, list[Row]]:
    """The settings for a model of one channel, which has one mean and one std."""
    for name in "mean", "std":
        if len(set(values := getattr(preprocessing, name))) > 1:
            if getattr(options, name) is not None:
                raise EdgettaError(
                    f"The model takes one grey channel, and {flag_name(name)} has three values.",
                    "Give one number.",
                )
            values = (round(float(np.mean(values)), 6),) * 3
            log.warning(
                "The model takes one grey channel, so its %s is taken as %g, the average "
                "of three, as timm does. If training used another, give %s.",
                name,
                values[0],
                flag_name(name),
            )
            preprocessing = replace(preprocessing, **{name: values})
            rows = [
                (name, as_typed(name, values), f"{row[2]}, averaged") if row[0] == name else row
                for row in rows
            ]
    return preprocessing, [*rows, ("channels", "1", "the model; the graph turns RGB into grey")]


def resolve_pixel_range(
    options: ExportOptions, stated: PixelRange | None = None
) -> tuple[PixelRange | None, list[Row]]:
    """The flag's range, else the one that the checkpoint states, with its row if there is one."""
    found = options.pixel_range or stated
    origin = "--pixel-range" if options.pixel_range else "checkpoint"
    return found, [("pixel_range", f"{found[0]} to {found[1]}", origin)] if found else []


def multi_label_error(evidence: str) -> EdgettaError:
    return EdgettaError(
        f"{evidence}, so it is multi-label, and edgetta picks one class.",
        "Train it with one label for each image.",
    )


def _check_normalisation(preprocessing: Preprocessing) -> None:
    mean, std = preprocessing.mean, preprocessing.std
    if not all(map(math.isfinite, mean + std)) or max(map(abs, mean)) > 1 or max(std) > 10:
        raise EdgettaError(
            f"--mean {as_typed('mean', mean)} and --std {as_typed('std', std)} do not suit "
            "pixels in [0, 1].",
            "If they are for pixels in [0, 255], divide both by 255.",
        )


def as_typed(name: str, value: Any) -> str:
    if name == "input_size":
        return f"{value[1]}x{value[2]}"
    return " ".join(f"{part:g}" for part in value) if isinstance(value, tuple) else str(value)
