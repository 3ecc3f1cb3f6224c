"""The options of `export` and `finetune`. None leaves a setting to the checkpoint or the model."""

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

from edgetta.bundle.bare import CHECKPOINT_SUFFIXES
from edgetta.bundle.manifest import Precision
from edgetta.imaging.depth import check_pixel_range
from edgetta.imaging.views import CropMode, Interpolation
from edgetta.options.flags import (
    BlackAndWhite,
    Flag,
    Options,
    Overwrite,
    SplitName,
    labelled_images,
    one_of,
)
from edgetta.text import encodable

_RGB = tuple[float, float, float]


@dataclass(frozen=True)
class ModelOptions(Options):
    model: Annotated[
        Any,
        Flag(
            "A timm name, torchvision:NAME, hf:NAME_OR_FOLDER, file.py:function, a .onnx or .pt2 "
            "file, or a checkpoint that names its architecture.",
            "MODEL",
            str,
            is_argument=True,
        ),
    ]
    _: KW_ONLY
    checkpoint: Annotated[
        Any, Flag("Your weights, in place of the published ones.", "FILE", Path)
    ] = None
    input_size: Annotated[
        Any, Flag("The size in pixels that the model was trained at.", "N|HxW", str)
    ] = None
    mean: Annotated[
        Any,
        Flag(
            "What training subtracted from pixels in [0, 1]. One number stands for three.",
            "R G B",
            _RGB,
        ),
    ] = None
    std: Annotated[Any, Flag("What training then divided them by.", "R G B", _RGB)] = None
    crop_pct: Annotated[
        float | None,
        Flag("How much of the resized frame is kept: 0.875 cuts 256 px to 224.", "SHARE"),
    ] = None
    crop_mode: Annotated[
        str | None,
        one_of(
            get_args(CropMode), "Whether a frame is cropped, stretched or padded to fit the input."
        ),
    ] = None
    interpolation: Annotated[
        str | None, one_of(get_args(Interpolation), "The filter that training resized with.")
    ] = None
    weights: Annotated[
        str | None,
        one_of(
            ("ema", "plain"), "Which to take from a checkpoint with averaged and plain weights."
        ),
    ] = None
    pixel_range: BlackAndWhite = None
    split: SplitName = None
    overwrite: Overwrite = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("pixel_range", check_pixel_range(self.pixel_range))
        if isinstance(self.model, os.PathLike):
            self._set("model", os.fspath(self.model))

    @property
    def is_onnx_file(self) -> bool:
        return isinstance(self.model, str) and self.model.lower().endswith(".onnx")

    @property
    def is_checkpoint_file(self) -> bool:
        return isinstance(self.model, str) and self.model.lower().endswith(CHECKPOINT_SUFFIXES)

    @property
    def model_name(self) -> str:
        """The model's name, without the folders of this machine."""
        if not isinstance(self.model, str):
            return type(self.model).__name__
        kind, colon, rest = encodable(self.model).partition(":")
        if colon and kind in ("hf", "local-dir"):
            folder = Path(rest).expanduser()
            local = folder.is_absolute() or folder.is_dir()
            return f"{kind}:{folder.resolve().name if local else rest}"
        return self.model if kind in ("hf-hub", "hf_hub") else Path(kind + colon + rest).name


@dataclass(frozen=True)
class FinetuneOptions(ModelOptions):
    data: Annotated[Any, labelled_images("The training images.")]
    output: Annotated[Any, Flag("The .safetensors file to write.", "FILE", Path, short="-o")]
    _: KW_ONLY
    head: Annotated[
        str | None,
        one_of(
            ("plain", "mean-max"),
            "What the new layer reads: the model's own features, or the mean and the maximum of "
            "its last two stages, for small defects. By default, whichever does better.",
        ),
    ] = None


@dataclass(frozen=True)
class ExportOptions(ModelOptions):
    output: Annotated[
        Any, Flag("The folder to write; engines/MODEL by default.", "BUNDLE", Path, short="-o")
    ] = None
    _: KW_ONLY
    labels: Annotated[
        Any,
        Flag(
            "The class names in output order: a text file, the training folder, or 'published' "
            "for MODEL's own.",
            "PATH",
            Path,
        ),
    ] = None
    num_classes: Annotated[
        int | None, Flag("Fail unless the weights have this many classes.", "N")
    ] = None
    precision: Annotated[
        str,
        one_of(
            get_args(Precision), "A faster number format to store beside fp32. int8 needs --data."
        ),
    ] = "fp32"
    data: Annotated[
        Any, labelled_images("Images to check the accuracy and the preprocessing on.")
    ] = None
    label_order: Annotated[
        str | None,
        one_of(("torchvision", "timm"), "Which library numbered the class folders in training."),
    ] = None
    outputs: Annotated[
        str | None,
        one_of(("logits", "probabilities"), "What the model returns, if export cannot tell."),
    ] = None
    channel_order: Annotated[
        str | None, one_of(("rgb", "bgr"), "The colour order that the model was trained on.")
    ] = None
    layout: Annotated[
        str | None,
        one_of(("nchw", "nhwc"), "Whether a .onnx file takes its channels first or last."),
    ] = None
    output_name: Annotated[
        Any, Flag("Which output holds the class scores: a name, or a position from 0.", "NAME", str)
    ] = None
    tensorrt: Annotated[bool, Flag("Then run `edgetta build` for this GPU.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_name is not None:
            self._set("output_name", str(self.output_name))
