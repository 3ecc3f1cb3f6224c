"""Choosing how images are fitted to the input and what the head reads, on held-out folds."""

import math
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from edgetta.data.copies import with_copies_grouped
from edgetta.data.sets import LabelledSet
from edgetta.errors import EdgettaError
from edgetta.export.finetune.head import HeadTrial, HeldOut
from edgetta.export.finetune.layers import Layers, head_inputs
from edgetta.export.finetune.stages import find_stages
from edgetta.export.models.torch_model import TorchModel
from edgetta.export.result import Row
from edgetta.imaging.views import Preprocessing, resized_size
from edgetta.options.export import FinetuneOptions
from edgetta.replay.metrics import balanced_accuracy

_LEAST_GAIN = 0.01  # in the held-out loss, for which the plainer choice is given up
_CLEARLY = 2.0  # standard errors. A crop must win by these too, since it is blind at the edges
_HARDLY_DIFFERENT = 0.85  # of two views' areas, the smaller over the larger


@dataclass(frozen=True)
class Choice:
    trial: HeadTrial
    preprocessing: Preprocessing
    stages: dict[str, int]  # that the head reads, with their channels; none for the plain head
    samples: np.ndarray  # as `LabelledSet.samples`, with near copies joined
    rows: list[Row]


def choose(
    options: FinetuneOptions, model: TorchModel, layers: Layers, data: LabelledSet
) -> Choice:
    """The head is chosen on whole images. The model's own crop is then tried with that head."""
    published = model.preprocessing
    is_free = options.crop_mode is None and options.crop_pct is None
    whole = structs.replace(published, crop_mode="squash", crop_pct=1.0)
    choice = _choose_head(
        options.head, replace(model, preprocessing=whole if is_free else published), layers, data
    )
    if not is_free:
        return choice
    reason = "the whole image; the model's own crop hardly differs"
    if len(choice.trial.held_out.rows) == 0:
        reason = "the whole image, by default"
    elif data.boxes is not None:
        reason = "the whole box, as `predict_batch` will take it"
    elif _differs_from_whole(published, data):
        own, pooled = _features(model, layers, data, choice.stages)
        trial = _try(pooled if choice.stages else own, data, choice.samples, choice.stages)
        cropped, kept = trial.held_out, choice.trial.held_out
        if _is_clearly_lower(cropped, kept, choice.samples):
            choice = replace(choice, trial=trial, preprocessing=published)
            reason = f"the model's own; the whole image did worse {_scored(kept, data)}"
        else:
            reason = f"the whole image; a crop was not clearly better {_scored(cropped, data)}"
    rows = [
        ("crop_pct", str(choice.preprocessing.crop_pct), "chosen with crop_mode"),
        ("crop_mode", choice.preprocessing.crop_mode, reason),
    ]
    return replace(choice, rows=[*rows, *choice.rows])


def _choose_head(asked: str | None, model: TorchModel, layers: Layers, data: LabelledSet) -> Choice:
    stages = {} if asked == "plain" else find_stages(model, layers)
    if asked == "mean-max" and not stages:
        raise EdgettaError(
            f"{model.name} does not end in two stages of feature maps under one last layer, so "
            "it cannot have a mean-max head.",
            "Leave --head out, or use a convolutional net such as resnet18.a1_in1k.",
        )
    own, pooled = _features(model, layers, data, stages)
    samples = (data if data.states_groups else with_copies_grouped(data, own)).samples

    def chosen(trial: HeadTrial, read: dict[str, int], reason: str) -> Choice:
        name = f"mean-max of {' and '.join(read)}" if read else "plain"
        return Choice(trial, model.preprocessing, read, samples, [("head", name, reason)])

    if asked or not stages:
        reason = "--head" if asked else "the model has no stages for mean-max"
        return chosen(_try(pooled if stages else own, data, samples, stages), stages, reason)
    plain = _try(own, data, samples, {})
    if len(plain.held_out.rows) == 0:
        return chosen(plain, {}, "by default")
    mean_max = _try(pooled, data, samples, stages)
    if mean_max.held_out.losses.mean() < plain.held_out.losses.mean() - _LEAST_GAIN:
        return chosen(
            mean_max, stages, f"a plain head fitted worse {_scored(plain.held_out, data)}"
        )
    return chosen(plain, {}, f"mean-max fitted no better {_scored(mean_max.held_out, data)}")


def _features(
    model: TorchModel, layers: Layers, data: LabelledSet, stages: dict[str, int]
) -> list[np.ndarray]:
    """What a plain head reads, and what a mean-max head does."""
    features = head_inputs(model, layers, data, stages)
    return np.split(features, [features.shape[1] - 2 * sum(stages.values())], axis=1)


def _try(
    features: np.ndarray, data: LabelledSet, samples: np.ndarray, stages: dict[str, int]
) -> HeadTrial:
    widths = np.repeat(list(stages.values()), 2).tolist()
    return HeadTrial(features, data.labels, len(data.classes), samples, widths)


def _differs_from_whole(published: Preprocessing, data: LabelledSet) -> bool:
    """Whether its crop or its padding matters enough to be worth a second pass over the images."""
    resized = np.median(
        [math.prod(resized_size(published, *shape)) for shape in data.some_shapes()]
    )
    return not _HARDLY_DIFFERENT < math.prod(published.size) / resized < 1 / _HARDLY_DIFFERENT


def _is_clearly_lower(rival: HeldOut, own: HeldOut, samples: np.ndarray) -> bool:
    """By a paired test on the losses, in which a group counts as one draw."""
    gains = own.losses - rival.losses
    by_group = np.bincount(samples[own.rows], gains - gains.mean())
    error = math.sqrt(np.sum(by_group**2)) / len(gains)
    return bool(gains.mean() > max(_LEAST_GAIN, _CLEARLY * error))


def _scored(held_out: HeldOut, data: LabelledSet) -> str:
    return f"({balanced_accuracy(held_out.guesses, data.labels[held_out.rows]):.1%} balanced)"
