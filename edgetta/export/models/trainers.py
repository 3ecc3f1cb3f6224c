"""What each trainer's checkpoint states of the network, its input and its classes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from edgetta.data.labels import listed_labels
from edgetta.errors import EdgettaError
from edgetta.export.models.checkpoints import Checkpoint
from edgetta.export.models.mmengine import MmConfig
from edgetta.export.models.pickles import damaged
from edgetta.export.settings import IMAGENET, crop_fraction, multi_label_error
from edgetta.text import get_logger, some

log = get_logger(__name__)

Notes = Mapping[Any, Any]

_TORCHVISION = IMAGENET | {"crop_mode": "center", "interpolation": "bilinear"}
# How torchvision builds these two when it loads their published weights.
_AS_PRETRAINED = {
    "googlenet": {"transform_input": True, "aux_logits": False, "init_weights": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}
# VGG and AlexNet wrap this part alone when they train on several GPUs.
_PARALLEL_FEATURES = ((r"^features\.module\.", "features."),)
_EXAMPLES_NOTES = {"arch", "best_acc1", "epoch", "optimizer", "scheduler"}
_SECTIONS = ("args", "hyper_parameters", "hparams", "config", "cfg")
_DEEPEST = 8  # sections, one inside another
_MODEL_NAMES = ("arch", "model_name", "architecture", "backbone", "model")
_SIZE_NAMES = ("img_size", "image_size", "imgsz", "resolution", "input_size")
_CLASS_NAMES = ("classes", "class_names", "class_to_idx", "idx_to_class")
_MAY_MATTER = re.compile(
    r"pool|crop|resize|normali[sz]|in_chan|gr[ae]y|bgr|^(mean|std|gp)$", re.IGNORECASE
)


class _Config(msgspec.Struct):
    arguments: dict[str, Any] = {}


@dataclass(frozen=True)
class Stated:
    origin: str = ""  # for the table of settings
    model: str = ""  # as MODEL would name it
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for that model's builder
    settings: Mapping[str, Any] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    channel_order: str | None = None
    renames: tuple[tuple[str, str], ...] = ()  # a pattern in a tensor's name, and what `model` has


def read_stated(checkpoint: Checkpoint) -> Stated:
    if card := checkpoint.card:
        try:
            arguments = msgspec.json.decode(card.config or "{}", type=_Config).arguments
        except msgspec.DecodeError as error:
            raise damaged(checkpoint.path, error) from error
        return Stated(
            "checkpoint",
            card.model,
            arguments,
            msgspec.structs.asdict(card.preprocessing),
            card.labels,
        )
    notes = checkpoint.notes
    if notes.get("multi_label") is True:
        raise multi_label_error(f"{checkpoint.path} was trained with multi_label")
    for read in _timm, _jetson_inference, _torchvision, _mmengine:
        if stated := read(notes):
            return replace(stated, labels=stated.labels or _labels(notes))
    return _any_script(notes)


def _section(notes: Notes, name: str) -> Notes:
    return notes[name] if isinstance(notes.get(name), Mapping) else {}


def _labels(section: Notes) -> tuple[str, ...]:
    for name in _CLASS_NAMES:
        if isinstance(value := section.get(name), list | dict) and len(value) > 1:
            try:
                return listed_labels(value)
            except EdgettaError as error:
                log.warning("The checkpoint's %s is not used. %s", name, error.cause)
    return ()


def _timm(notes: Notes) -> Stated | None:
    """train.py. Its other arguments to create_model matter only in training."""
    given = _section(notes, "args")
    if "arch" not in notes or not given:
        return None
    size, side = given.get("input_size"), given.get("img_size")
    channels = given.get("in_chans") or (
        size[0] if isinstance(size, list) and len(size) == 3 else 3
    )
    mode = given.get("input_img_mode")
    if (channels, mode) not in [(3, None), (3, "RGB"), (1, None), (1, "L")]:
        raise EdgettaError(
            f"The checkpoint was trained on {channels}-channel {mode or 'images'}, and "
            "edgetta feeds RGB or grey.",
            "Convert from RGB inside a file.py:factory, and give the bare state_dict().",
        )
    if given.get("naflex_loader"):
        log.warning(
            "The checkpoint was trained on images of their own shapes (naflex_loader), "
            "and edgetta resizes each to one."
        )
    arguments = {
        "global_pool": given.get("gp"),
        "bn_eps": given.get("bn_eps"),
        "in_chans": 1 if channels == 1 else None,
    }
    arguments = {name: value for name, value in arguments.items() if value is not None}
    settings = {
        name: given.get(name) or None for name in ("crop_pct", "interpolation", "mean", "std")
    }
    return Stated(
        "checkpoint's training arguments",
        str(notes["arch"]).removeprefix("hf-hub:timm/").removeprefix("hf_hub:timm/"),
        arguments | dict(_section(given, "model_kwargs")),
        settings | {"input_size": size or side or _section(given, "model_kwargs").get("img_size")},
        renames=((r".*\.aux_bn\..*", ""),),  # --split-bn's, which evaluation does not use
    )


def _jetson_inference(notes: Notes) -> Stated | None:
    """pytorch-classification's train.py. Until it saved its classes, it cropped from 256 px."""
    if not (isinstance(side := notes.get("resolution"), int) and "arch" in notes):
        return None
    kept = 1.0 if "classes" in notes else crop_fraction(side, 256)
    return Stated(
        "jetson-inference's checkpoint",
        f"torchvision:{notes['arch']}",
        _AS_PRETRAINED.get(str(notes["arch"]), {}),
        _TORCHVISION | {"input_size": side, "crop_pct": kept},
        renames=_PARALLEL_FEATURES,
    )


def _torchvision(notes: Notes) -> Stated | None:
    """torchvision's reference train.py, and PyTorch's ImageNet example."""
    given = _section(notes, "args")
    crop, resize = given.get("val_crop_size"), given.get("val_resize_size")
    if isinstance(crop, int) and isinstance(resize, int) and resize:
        name, stated = given.get("model"), {"interpolation": given.get("interpolation")}
    elif {"arch", "best_acc1"} <= notes.keys() <= _EXAMPLES_NOTES:
        # Copies of the example often change its sizes, and they do not save them.
        return Stated("checkpoint", f"torchvision:{notes['arch']}", renames=_PARALLEL_FEATURES)
    else:
        return None
    settings = _TORCHVISION | stated | {"input_size": crop, "crop_pct": crop_fraction(crop, resize)}
    return Stated("checkpoint's training arguments", f"torchvision:{name}", {}, settings)


def _mmengine(notes: Notes) -> Stated | None:
    meta = _section(notes, "meta")
    if not meta.keys() & {"cfg", "dataset_meta", "mmengine_version"}:
        return None
    config = MmConfig(str(meta.get("cfg", "")))
    return Stated(
        "checkpoint's config",
        config.model(),
        {},
        config.settings(),
        _labels(_section(meta, "dataset_meta")),
        config.channel_order(),
        ((r"^backbone\.", ""), (r"^head\.fc\.", "fc.")),
    )


def _any_script(notes: Notes) -> Stated:
    """The names that Lightning modules and home-made scripts most often use."""
    found = _all_values(notes)
    # A lone number for input_size is as often the width of a layer.
    sizes = (
        found[name]
        for name in _SIZE_NAMES
        if isinstance(found.get(name), list if name == "input_size" else int | list)
    )
    settings = {"input_size": next(sizes, None)}
    if all(isinstance(found.get(n), list) and len(found[n]) in (1, 3) for n in ("mean", "std")):
        settings |= {"mean": found["mean"], "std": found["std"]}
    for name in "crop_pct", "interpolation":
        if isinstance(found.get(name), float | str):
            settings[name] = found[name]
    unknown = [
        f"{key}={value}"
        for key, value in found.items()
        if key not in settings and _MAY_MATTER.search(key) and value is not False
    ]
    if unknown:
        log.warning(
            "The checkpoint states %s, which edgetta does not understand. Check that "
            "MODEL and the flags agree with it.",
            some(unknown),
        )
    model = next((found[key] for key in _MODEL_NAMES if isinstance(found.get(key), str)), "")
    return Stated("checkpoint", model, {}, settings, _labels(found))


def _all_values(notes: Notes) -> dict[str, Any]:
    """By name, from the top and from all through the usual sections. The outermost one counts."""

    def is_section(key: Any, value: Any) -> bool:
        return isinstance(value, dict) and key not in _CLASS_NAMES

    found: dict[str, Any] = {}
    level = [item for item in notes.items() if item[0] in _SECTIONS or not is_section(*item)]
    for _ in range(_DEEPEST):
        for key, value in level:
            if value is not None and not is_section(key, value):
                found.setdefault(str(key), value)
        level = [item for key, value in level if is_section(key, value) for item in value.items()]
    return found
