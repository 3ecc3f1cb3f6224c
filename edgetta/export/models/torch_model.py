"""A torch classifier ready to run: its source, its checkpoint and its preprocessing together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn

from edgetta.errors import EdgettaError, brief
from edgetta.export.models.checkpoints import Checkpoint, read_checkpoint
from edgetta.export.models.published import PublishedModel
from edgetta.export.models.sources import open_source
from edgetta.export.models.weights import Weights, find_weights, load_weights
from edgetta.export.options import ExportOptions, Row
from edgetta.export.settings import Layer, parse_size, resolve
from edgetta.imaging.views import Preprocessing


@dataclass(frozen=True)
class TorchModel:
    source: PublishedModel
    preprocessing: Preprocessing
    rows: list[Row]
    checkpoint: Checkpoint | None
    copies: dict[str, Weights]  # the checkpoint's weights by kind, the chosen ones first

    @property
    def module(self) -> nn.Module:
        return self.source.module

    def load(self, kind: str | None = None, optional: tuple[str, ...] = ()) -> None:
        """Put the checkpoint's chosen weights, or those of another kind, into the module."""
        if self.checkpoint:
            weights = self.copies[kind or next(iter(self.copies))]
            load_weights(self.module, weights, self.checkpoint, optional)

    def run(self, inputs: np.ndarray, channels_last: bool = False) -> np.ndarray:
        """The module's (batch, classes) scores for normalised (batch, 3, height, width) images."""
        layout = torch.channels_last if channels_last else torch.contiguous_format
        device = next((weight.device for weight in self.module.parameters()), "cpu")
        try:
            with torch.no_grad():
                scores = scores_of(
                    self.module(torch.tensor(inputs).to(device, memory_format=layout))
                )
        except Exception as error:  # the model's own code
            raise EdgettaError(
                f"The model fails on a batch of shape {inputs.shape} ({brief(error)}).",
                "Check --input-size, and that the model takes RGB batches of any size.",
            ) from error
        shape = tuple(scores.shape) if isinstance(scores, torch.Tensor) else type(scores).__name__
        if (
            isinstance(shape, str)
            or shape[:1] != (len(inputs),)
            or sum(n > 1 for n in shape[1:]) > 1
        ):
            raise EdgettaError(
                f"The model returns {shape} for {len(inputs)} images.",
                "A classifier must return one tensor of (batch, classes).",
            )
        return scores.reshape(len(inputs), -1).float().cpu().numpy()


def scores_of(output: Any) -> Any:
    """The class scores in a module's output, which Hugging Face models wrap."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return output[0] if isinstance(output, tuple | list) and len(output) == 1 else output


def open_torch_model(options: ExportOptions) -> TorchModel:
    """Build the model and settle its settings. `TorchModel.load` then loads the checkpoint."""
    checkpoint = read_checkpoint(options.checkpoint) if options.checkpoint else None
    card = checkpoint.card if checkpoint else None
    layers = _stated(checkpoint) if checkpoint else []
    sizes = [parse_size(options.input_size)] if options.input_size is not None else []
    sizes += [settings["input_size"] for _, settings in layers if settings.get("input_size")]
    source = open_source(
        options,
        pretrained=checkpoint is None,
        size=tuple(sizes[0][1:]) if sizes else None,
        config=card.config if card else "",
    )
    source.module.float().cpu().eval()
    preprocessing, rows = resolve(options, [*layers, *source.settings])
    if checkpoint is None:
        if options.weights:
            raise EdgettaError("--weights chooses within a checkpoint.", "Give --checkpoint too.")
        rows.append(("weights", "the model's own", options.model_name))
        return TorchModel(source, preprocessing, rows, None, {})
    copies = find_weights(checkpoint, source.module)
    kind = options.weights or next(iter(copies))
    if kind not in copies:
        raise EdgettaError(f"{checkpoint.path} has no {kind} weights.", "Leave --weights out.")
    origin = checkpoint.path.name
    origin += f", under {copies[kind].prefix[:-1]}" if copies[kind].prefix else ""
    origin += "".join(f"; --weights {other} takes the others" for other in copies if other != kind)
    origin += "; it has no averaged (EMA) copy" if list(copies) == ["plain"] else ""
    rows.append(("weights", "EMA" if kind == "ema" else kind, origin))
    return TorchModel(source, preprocessing, rows, checkpoint, {kind: copies[kind]} | copies)


def _stated(checkpoint: Checkpoint) -> list[Layer]:
    """The preprocessing that a checkpoint of finetune's or of timm's train.py records."""
    if checkpoint.card:
        return [("checkpoint", msgspec.structs.asdict(checkpoint.card.preprocessing))]
    arguments = checkpoint.arguments or {}
    settings = {name: arguments.get(name) or None for name in ("crop_pct", "interpolation")}
    for name in ("mean", "std"):
        values = list(arguments.get(name) or ())
        settings[name] = (values * 3 if len(values) == 1 else values) or None
    side = arguments.get("img_size")
    settings["input_size"] = arguments.get("input_size") or ((3, side, side) if side else None)
    return [("checkpoint's training arguments", settings)]
