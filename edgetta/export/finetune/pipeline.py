"""`edgetta finetune`: a new linear head on a frozen backbone."""

import numpy as np

from edgetta.data.names import check_class_count, check_one_spelling
from edgetta.data.sets import LabelledSet, open_set
from edgetta.errors import EdgettaError
from edgetta.export.finetune.choice import Choice, choose
from edgetta.export.finetune.layers import find_head, install_head
from edgetta.export.models.checkpoints import Card, write_checkpoint
from edgetta.export.models.opening import open_torch_model
from edgetta.export.models.pooling import Pooling, install_pooling
from edgetta.export.result import ExportResult, Row
from edgetta.export.scoring import balance_row, describe_fitting
from edgetta.options.export import ExportOptions, FinetuneOptions
from edgetta.outputs import Output
from edgetta.replay.chance import check_above_chance
from edgetta.replay.metrics import class_scores
from edgetta.text import get_logger

log = get_logger(__name__)


def finetune(options: FinetuneOptions) -> ExportResult:
    """Fit a head on `options.data`, and write a checkpoint that `export` needs no flags for."""
    if options.data is None or options.output is None:
        raise EdgettaError("finetune needs --data, and -o for the checkpoint that it writes.")
    if options.is_onnx_file:
        raise EdgettaError(
            "finetune needs a torch model, not a .onnx file.", "Name the architecture."
        )
    inputs = [options.model, options.checkpoint, options.data]
    output = Output(options.output, "checkpoint", options.overwrite, inputs, new_folder=True)
    shared = {name: value for name, value in vars(options).items() if name != "head"}
    model = open_torch_model(ExportOptions(**shared))
    if model.stated.channel_order == "bgr":
        raise EdgettaError(
            "finetune feeds RGB.", "For a BGR backbone, swap them in a file.py:factory."
        )
    data = open_set(options.data, model.pixel_range, "train", options.split)
    _check_classes(data)
    layers = find_head(model)
    model.load(optional=tuple(layers))
    choice = choose(options, model, layers, data)
    head, pooling = choice.trial.fit(), None
    if choice.stages:
        pooling = Pooling(tuple(choice.stages), next(iter(layers)))
        install_pooling(model.module, pooling, head.weight.shape[1])
    install_head(layers, head)
    card = Card(
        model.name,
        tuple(data.classes),
        choice.preprocessing,
        model.source.config,
        model.pixel_range,
        pooling,
    )
    write_checkpoint(output, model.module.state_dict(), card, data.digests)
    held_out = choice.trial.held_out
    rows = {row[0]: row for row in [*model.rows, *choice.rows, *_score_rows(choice, data)]}
    return ExportResult(
        options.output,
        list(rows.values()),
        (describe_fitting(choice.preprocessing, data),),
        class_scores(held_out.guesses, data.labels[held_out.rows], data.classes),
    )


def _score_rows(choice: Choice, data: LabelledSet) -> list[Row]:
    held_out = choice.trial.held_out
    guesses, truth = held_out.guesses, data.labels[held_out.rows]
    samples = choice.samples[held_out.rows]
    rows = [
        ("classes", str(len(data.classes)), f"the {len(data)} training images"),
        (
            "L2 strength",
            f"{choice.trial.strength:.1e}",
            "the penalty on large weights, "
            + ("chosen on held-out images" if len(truth) else "by default"),
        ),
    ]
    if not len(truth):
        return rows
    try:
        check_above_chance(guesses, truth, len(data.classes), samples)
    except EdgettaError as error:
        log.warning("%s Add images of the weak classes, or try another model.", error.cause)
    origin = f"accuracy on {len(truth)} held-out training images"
    if (groups := len(np.unique(samples))) < len(truth):
        origin += f", in {groups} groups that were kept whole"
    top1 = "top-1", f"{np.mean(guesses == truth):.2%}", origin
    return [*rows, top1, balance_row(guesses, truth, data.classes)]


def _check_classes(data: LabelledSet) -> None:
    if data.unchecked:
        log.warning(
            "%d of the labels are still a model's own answers, so the held-out figures may flatter "
            "the new head. Once someone has checked them, clear their labelled_by cells.",
            data.unchecked,
        )
    check_one_spelling(data.classes)
    check_class_count(len(data.classes), "The data", least=2)
    counts = np.bincount(data.labels, minlength=len(data.classes))
    if not counts.all():
        raise EdgettaError(
            f"The data has no images of {data.classes[counts.argmin()]!r}.",
            "Add some, or remove that class.",
        )
