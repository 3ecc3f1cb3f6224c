"""Hugging Face image classifiers, and their image processors in timm's terms."""

import contextlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import transformers
from PIL import Image

from edgetta.data.names import unique
from edgetta.errors import EdgettaError
from edgetta.export.models.adapters import base_name, base_of, find_adapter, merge
from edgetta.export.models.ends import is_vit_embedding
from edgetta.export.models.published import PublishedModel, imagenet_names
from edgetta.export.probes import probe_images
from edgetta.export.settings import Doubt, crop_fraction
from edgetta.imaging.frames import describe_array
from edgetta.imaging.resample import make_views
from edgetta.imaging.views import Preprocessing, View
from edgetta.text import get_logger

log = get_logger(__name__)


def open_huggingface(name: str, pretrained: bool, saved_config: str) -> PublishedModel:
    """A hub name or a `save_pretrained` folder. With `saved_config`, neither is read."""
    classifier = transformers.AutoModelForImageClassification
    arguments = {"trust_remote_code": False, "attn_implementation": "eager"}
    if saved_config:
        config = transformers.AutoConfig.for_model(**json.loads(saved_config))
        module = classifier.from_config(config, **arguments)
        return PublishedModel(_at_any_size(module), config=saved_config)
    name = str(Path(name).expanduser())
    adapter, missing = find_adapter(name), set()
    if pretrained:
        with base_of(adapter) if adapter else contextlib.nullcontext(name) as base, _no_report():
            module, report = classifier.from_pretrained(base, output_loading_info=True, **arguments)
        missing = set(report["missing_keys"])
    elif adapter:
        raise EdgettaError(
            f"hf:{name} has an adapter, which --checkpoint would leave out.",
            "Leave --checkpoint out, or give the plain model as MODEL.",
        )
    else:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        module = classifier.from_config(config, **arguments)
    if adapter:
        module, replaced = merge(module, adapter)
        missing -= replaced.keys()
        _name_new_head(module.config, adapter, replaced)
    if lost := sorted(key for key in missing if "classifier" not in key):
        raise EdgettaError(
            f"hf:{name} lacks {len(lost)} of its model's weights, such as {lost[0]}."
        )
    config = json.loads(module.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    places = filter(None, [name, base_name(adapter) if adapter else ""])
    processor = next(filter(None, map(_processor, places)), None)
    settings, doubts = _settings(processor) if processor else ({}, [])
    return PublishedModel(
        _at_any_size(module),
        [("its image processor", settings)],
        *_names(module.config),
        json.dumps(config),
        bool(missing),
        doubts,
    )


@contextlib.contextmanager
def _no_report() -> Iterator[None]:
    """transformers would warn of the missing last layer, which is what `finetune` is for."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _at_any_size(module: Any) -> Any:
    """A ViT refuses other input sizes, unless each call tells it to resize its positions."""
    keyword = "interpolate_pos_encoding"
    takes_keyword = keyword in inspect.signature(module.forward).parameters
    if takes_keyword and any(map(is_vit_embedding, module.modules())):
        module.register_forward_pre_hook(
            lambda _, given, named: (given, named | {keyword: True}), with_kwargs=True
        )
    return module


def _name_new_head(config: Any, adapter: Path, replaced: dict[str, int]) -> None:
    """An adapter with a head of its own does not have the classes of the model that it names."""
    if widths := [length for key, length in replaced.items() if "classifier" in key]:
        beside = adapter / "config.json"
        names = json.loads(beside.read_bytes()).get("id2label", {}) if beside.is_file() else {}
        if len(names) != widths[-1]:
            names = {index: f"LABEL_{index}" for index in range(widths[-1])}
        config.id2label = {int(index): name for index, name in names.items()}
        config.label2id = {name: index for index, name in config.id2label.items()}


def _names(config: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    names = [str(name) for _, name in sorted(config.id2label.items())]
    if names[:1] == ["LABEL_0"]:
        return (), ()
    labels, ids = imagenet_names("imagenet-1k")
    same = sum(name.split(",")[0] == label for name, label in zip(names, labels, strict=False))
    if len(names) == len(labels) and same > 0.98 * len(labels):
        return labels, ids
    return unique(names, range(len(names))), ()


def _processor(name: str) -> Any:
    try:
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:  # there is none, so the flags are asked for
        return None


def _settings(processor: Any) -> tuple[dict[str, Any], list[Doubt]]:
    """What the processor states, provided that those settings reproduce what it does."""
    with contextlib.suppress(KeyError, msgspec.ValidationError):
        settings = _translate(processor.to_dict())
        preprocessing = msgspec.convert(settings, Preprocessing)
        image = probe_images(1, 300, 400)[0]
        theirs = np.asarray(processor(Image.fromarray(image))["pixel_values"][0])
        ours = make_views(describe_array(image), [View()], preprocessing)[0]
        grey_level = 1 / 255 / min(preprocessing.std)
        if ours.shape == theirs.shape and np.abs(ours - theirs).mean() < 2 * grey_level:
            return settings, []
    log.warning(
        "%s has steps that edgetta cannot follow, so it is not used.", type(processor).__name__
    )
    is_bgr = getattr(processor, "do_flip_channel_order", False)
    return {}, [Doubt("channel_order", "do_flip_channel_order = True")] if is_bgr else []


def _translate(stated: dict[str, Any]) -> dict[str, Any]:
    size = stated["size"]
    short = size.get("shortest_edge")
    resized = cropped = (short, short) if short else (size["height"], size["width"])
    if short and stated.get("crop_pct"):  # ConvNeXt's processor, which squashes from 384 px up
        short = int(short / stated["crop_pct"]) if short < 384 else None
        resized = (short, short) if short else resized
    elif stated.get("do_center_crop"):
        cropped = stated["crop_size"]["height"], stated["crop_size"]["width"]
    unit = 255 * stated["rescale_factor"] if stated.get("do_rescale") else 255
    mean = stated["image_mean"] if stated.get("do_normalize") else 0
    std = stated["image_std"] if stated.get("do_normalize") else 1
    return {
        "input_size": (3, *cropped),
        "mean": np.round(np.broadcast_to(mean, 3) / unit, 9).tolist(),
        "std": np.round(np.broadcast_to(std, 3) / unit, 9).tolist(),
        "crop_pct": crop_fraction(cropped[0], resized[0]),
        "crop_mode": "center" if short else "squash",
        "interpolation": Image.Resampling(stated["resample"]).name.lower(),
    }
