"""Any model as a checked FP32 graph, before its classes are named or anything is written."""

import contextlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from edgetta.bundle.bare import PLAN_SUFFIXES, export_advice
from edgetta.bundle.probes import probe_inputs
from edgetta.data.names import check_class_count
from edgetta.errors import EdgettaError
from edgetta.export.foreign.original import open_foreign
from edgetta.export.graphs.checks import Run, check_graph, check_outputs, runner, serialise
from edgetta.export.graphs.ends import give_logits, output_kind, probabilities, take_rgb
from edgetta.export.options import ExportOptions, Row
from edgetta.export.original import Original
from edgetta.export.probes import probe_images
from edgetta.export.sizes import Resizable, agreeing_sizes, answers_by_size, fix_padding
from edgetta.imaging.views import Preprocessing, Size
from edgetta.progress import progress

_CHECK_IMAGES = 10


@dataclass(frozen=True)
class Candidate:
    graph: bytes
    run: Run
    preprocessing: Preprocessing
    probes: np.ndarray  # (n, height, width, 3) uint8
    classes: int
    rows: list[Row]
    original: Original
    original_gives: str  # "logits" or "probabilities"
    other_sizes: tuple[Size, ...]
    why_one_size: str
    channel_order: str  # of the original

    def inputs(self, size: Size | None = None) -> np.ndarray:
        return probe_inputs(self.probes, self.preprocessing, size)


class _Graph(NamedTuple):
    model: ir.Model
    content: bytes
    run: Run
    error: float  # against the original, at the full size
    other_sizes: tuple[Size, ...] = ()


def open_original(options: ExportOptions) -> Original:
    if options.is_onnx_file:
        return open_foreign(options)
    if isinstance(options.model, str) and options.model.lower().endswith(PLAN_SUFFIXES):
        raise EdgettaError(
            f"{options.model} is a TensorRT plan, whose weights cannot be read.",
            export_advice(Path(options.model)),
        )
    from edgetta.export.models.original import open_torch_original  # a .onnx file needs no torch

    return open_torch_original(options)


def make_candidate(options: ExportOptions) -> Candidate:
    original = open_original(options)
    preprocessing, order = (
        original.preprocessing,
        options.channel_order or original.channel_order or "rgb",
    )
    probes = probe_images(_CHECK_IMAGES, *preprocessing.size)
    inputs = partial(probe_inputs, probes, preprocessing)
    expected = original.run(in_own_order(inputs(None), order))
    width = expected.shape[1]
    classes = 2 if width == 1 else width
    check_class_count(classes, "The model", least=2)
    check_outputs(expected)

    def written(source: Original | Resizable) -> _Graph:
        model = source.convert(in_own_order(inputs(None), order), expected)
        if order == "bgr":
            take_rgb(model)
        return checked(model)

    def checked(model: ir.Model) -> _Graph:
        run = runner(content := serialise(model, width))
        return _Graph(
            model,
            content,
            run,
            check_graph(run, inputs(None), expected, original.name, original.precision),
        )

    def written_for_any_size(source: Resizable) -> _Graph:
        answers = answers_by_size(
            source.run, source.sizes, lambda size: in_own_order(inputs(size), order), width
        )
        if not answers:
            raise EdgettaError("the model fails at other sizes")
        with contextlib.suppress(EdgettaError):
            graph = written(source)
            if fix_padding(graph.model, inputs(None)):
                graph = checked(graph.model)
            branches = any(True for _ in graph.model.graph.subgraphs())  # FP16 and INT8 take none
            if not branches and (
                sizes := agreeing_sizes(graph.run, answers, inputs, original.precision)
            ):
                return graph._replace(other_sizes=sizes)
        raise EdgettaError("the model's code builds its input size into the ONNX graph")

    with progress("Writing and checking the graph"):
        try:
            found, why_one_size = written_for_any_size(original.resizable()), ""
        except EdgettaError as obstacle:
            why_one_size = obstacle.cause
        model, graph, run, error, sizes = written(original) if why_one_size else found
        scores = run(inputs(None))  # a quantised original's probabilities do not quite sum to 1
        outputs = output_kind(model, scores, options)
        kind = outputs[1]
        if (kind, width) != ("logits", classes):
            give_logits(model, kind, width)
            graph = serialise(model, classes)
            run = runner(graph)
            wanted = probabilities(scores, kind)
            check_graph(
                lambda batch: probabilities(run(batch)), inputs(None), wanted, original.name
            )
    rows = [
        *original.rows,
        (
            "channel order",
            order.upper(),
            "--channel-order"
            if options.channel_order
            else "the file"
            if original.channel_order
            else "default",
        ),
        outputs,
        ("check", f"within {error:.1e}", f"the ONNX graph's scores against {original.name}'s"),
    ]
    return Candidate(
        graph, run, preprocessing, probes, classes, rows, original, kind, sizes, why_one_size, order
    )


def in_own_order(inputs: np.ndarray, order: str) -> np.ndarray:
    """RGB inputs in the channel order that the original model takes."""
    return inputs[:, ::-1].copy() if order == "bgr" else inputs
