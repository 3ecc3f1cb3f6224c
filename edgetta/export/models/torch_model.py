"""A torch classifier ready to run: its source, its checkpoint and its preprocessing together."""

import contextlib
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from edgetta.errors import EdgettaError, brief
from edgetta.export.models.checkpoints import Checkpoint, check_not_pickled_whole, read_checkpoint
from edgetta.export.models.published import PublishedModel
from edgetta.export.models.sources import is_library_name, open_source
from edgetta.export.models.trainers import Stated, read_stated
from edgetta.export.models.weights import Weights, find_weights, load_weights, take_channels_from
from edgetta.export.options import ExportOptions, Row
from edgetta.export.settings import LUMA, for_grey, parse_size, resolve
from edgetta.imaging.views import Preprocessing
from edgetta.text import get_logger, some

log = get_logger(__name__)


@dataclass(frozen=True)
class TorchModel:
    source: PublishedModel
    preprocessing: Preprocessing
    rows: list[Row]
    checkpoint: Checkpoint | None
    copies: dict[str, Weights]  # the checkpoint's weights by kind, the chosen ones first
    name: str = ""
    stated: Stated = field(default_factory=Stated)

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
        except EdgettaError:
            raise
        except Exception as error:  # the model's own code
            raise EdgettaError(
                f"The model fails on a batch of shape {inputs.shape} ({brief(error)}).",
                "Check --input-size, and that the model takes RGB batches of any size.",
            ) from error
        if names := list(_named_outputs(scores)):
            raise EdgettaError(
                f"The model returns several outputs: {some(names)}.",
                "Name the class scores with --output-name.",
            )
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


def _named_outputs(output: Any) -> dict[str, Any]:
    """By key, by field, or else by position from 0."""
    if isinstance(output, Mapping):
        return {str(key): value for key, value in output.items()}
    if isinstance(output, tuple | list):
        return dict(
            zip(getattr(output, "_fields", map(str, range(len(output)))), output, strict=True)
        )
    return {}


def _pick_output(name: str, _: Any, __: Any, output: Any) -> Any:
    outputs = _named_outputs(output)
    if name not in outputs:
        raise EdgettaError(
            f"--output-name is {name!r}, and the model returns "
            f"{some(list(outputs)) or 'one tensor'}.",
            "Name the class scores." if outputs else "Leave it out.",
        )
    return outputs[name]


def _to_grey(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return (inputs[0] * inputs[0].new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)


def _takes_grey(module: nn.Module, size: tuple[int, int]) -> bool:
    def runs(channels: int) -> bool:
        with contextlib.suppress(Exception), torch.no_grad():  # the model's own code
            module(torch.zeros(2, channels, *size))
            return True
        return False

    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    return getattr(first, "in_channels", 1) != 3 and runs(1) and not runs(3)


def open_torch_model(options: ExportOptions) -> TorchModel:
    """Build the model and settle its settings. `TorchModel.load` then loads the checkpoint."""
    if alone := options.is_checkpoint_file:
        if options.checkpoint:
            raise EdgettaError(
                f"MODEL is the file {options.model}, and --checkpoint is another.",
                "Name the architecture as MODEL.",
            )
        options = replace(options, checkpoint=Path(options.model))
    checkpoint = read_checkpoint(options.checkpoint) if options.checkpoint else None
    stated = read_stated(checkpoint) if checkpoint else Stated()
    options = replace(
        options,
        model=_model_in(checkpoint, stated)
        if checkpoint and alone
        else _reconciled(options.model, stated),
    )
    same_library = str(options.model).startswith("torchvision:") == stated.model.startswith(
        "torchvision:"
    )
    size = (
        options.input_size if options.input_size is not None else stated.settings.get("input_size")
    )
    source = open_source(
        options,
        pretrained=checkpoint is None,
        size=None if size is None else parse_size(size)[1:],
        config=checkpoint.card.config if checkpoint and checkpoint.card else "",
        arguments=stated.arguments if same_library else {},
    )
    if stated.arguments and not source.config:
        log.warning(
            "The checkpoint's model was built with %s. Check that %s is too.",
            dict(stated.arguments),
            options.model_name,
        )
    module = source.module.float().cpu().eval()
    preprocessing, rows = resolve(options, [(stated.origin, stated.settings), *source.settings])
    if alone or (stated.arguments and source.config):
        built = "".join(f", {key}={value}" for key, value in stated.arguments.items())
        rows.insert(0, ("model", options.model_name + built, stated.origin))
    copies: dict[str, Weights] = {}
    if checkpoint:
        checkpoint = _renamed(checkpoint, stated, module)
        copies, row = _choose_weights(checkpoint, module, options.weights)
        take_channels_from(module, next(iter(copies.values())))
    elif options.weights:
        raise EdgettaError("--weights chooses within a checkpoint.", "Give --checkpoint too.")
    else:
        row = "weights", "the model's own", options.model_name
    if _takes_grey(module, preprocessing.size):
        preprocessing, rows = for_grey(options, preprocessing, rows)
        module.register_forward_pre_hook(_to_grey)
    if options.output_name is not None:
        module.register_forward_hook(partial(_pick_output, str(options.output_name)))
    return TorchModel(
        source, preprocessing, [*rows, row], checkpoint, copies, options.model_name, stated
    )


def _model_in(checkpoint: Checkpoint, stated: Stated) -> str:
    """The architecture that a checkpoint names. It cannot have a file of code run."""
    is_saved_whole = (
        stated.model.startswith("hf:")
        and ".py" not in stated.model
        and checkpoint.card
        and checkpoint.card.config
    )
    if is_saved_whole or is_library_name(stated.model):
        return stated.model
    check_not_pickled_whole(checkpoint)
    named = (
        f"names {stated.model!r}, which is not a model of timm or torchvision"
        if stated.model
        else "does not name its architecture"
    )
    raise EdgettaError(
        f"{checkpoint.path} {named}.",
        "Give it as MODEL, such as resnet50 or file.py:factory, with --checkpoint "
        f"{shlex.quote(str(checkpoint.path))}.",
    )


def _reconciled(model: Any, stated: Stated) -> Any:
    """MODEL, with the checkpoint's tag if it has none: timm's tags differ in their
    preprocessing."""
    if not (
        isinstance(model, str)
        and stated.model
        and is_library_name(model)
        and is_library_name(stated.model)
    ):
        return model
    ours, theirs = (name.rpartition(":")[2].partition(".")[0] for name in (model, stated.model))
    if ours != theirs:
        log.warning(
            "MODEL is %s, and the checkpoint was trained as %s. Weights can fit a "
            "network that computes something else.",
            model,
            stated.model,
        )
    return stated.model if model == theirs and ":" not in stated.model else model


def _renamed(checkpoint: Checkpoint, stated: Stated, module: nn.Module) -> Checkpoint:
    """The checkpoint with its trainer's names for tensors changed to the module's."""
    own, tensors = module.state_dict().keys(), {}
    for key, tensor in checkpoint.tensors.items():
        container, slash, name = key.rpartition("/")
        for pattern, new in () if name in own else stated.renames:
            if (changed := re.sub(pattern, new, name)) in own or not changed:
                name = changed
        if name:
            tensors[container + slash + name] = tensor
    return replace(checkpoint, tensors=tensors)


def _choose_weights(
    checkpoint: Checkpoint, module: nn.Module, asked: str | None
) -> tuple[dict[str, Weights], Row]:
    copies = find_weights(checkpoint, module)
    kind = asked or next(iter(copies))
    if kind not in copies:
        raise EdgettaError(f"{checkpoint.path} has no {kind} weights.", "Leave --weights out.")
    origin = checkpoint.path.name
    origin += f", under {copies[kind].prefix[:-1]}" if copies[kind].prefix else ""
    origin += "".join(f"; --weights {other} takes the others" for other in copies if other != kind)
    origin += "; it has no averaged (EMA) copy" if list(copies) == ["plain"] else ""
    return {kind: copies[kind]} | copies, ("weights", "EMA" if kind == "ema" else kind, origin)
