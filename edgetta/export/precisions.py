"""A checked FP32 graph in each precision that was asked for, with its answers to the probes."""

from dataclasses import dataclass, field

import numpy as np
import onnx

from edgetta.bundle.manifest import Precision
from edgetta.bundle.probes import logits_name
from edgetta.data.sets import LabelledSet
from edgetta.export.candidate import Candidate
from edgetta.export.graphs.checks import check_graph, runner, serialise
from edgetta.export.graphs.editing import simplified
from edgetta.export.graphs.features import with_features
from edgetta.export.graphs.fp16 import FP16_SCALES_OPSET, int8_with_fp16, to_fp16
from edgetta.export.graphs.int8 import to_int8
from edgetta.export.options import Row
from edgetta.export.scoring import batches, predict
from edgetta.export.sizes import agreeing_sizes, answers_by_size
from edgetta.imaging.views import Size
from edgetta.progress import progress
from edgetta.replay.metrics import balanced_accuracy
from edgetta.text import get_logger

log = get_logger(__name__)

MIXED = "int8-fp16"
_RANGE_IMAGES = 200


@dataclass
class Graphs:
    contents: dict[str, bytes]  # by precision, or `MIXED`
    probes: dict[str, np.ndarray]
    other_sizes: tuple[Size, ...]  # those that hold in every precision
    rows: list[Row] = field(default_factory=list)
    features: int = 0


def make_graphs(
    candidate: Candidate,
    precision: Precision,
    data: LabelledSet | None,
    predicted: np.ndarray | None,
) -> Graphs:
    """`predicted` holds the FP32 graph's label for each image of `data`."""
    inputs, sizes = candidate.inputs(), candidate.other_sizes
    answers = {size: candidate.run(candidate.inputs(size)) for size in (None, *sizes)}
    probes = {logits_name("fp32", size): logits for size, logits in answers.items()}
    made = Graphs({"fp32": candidate.graph}, {"images": candidate.probes, **probes}, sizes)
    scored = np.arange(0 if data is None else len(data))
    if precision == "fp16":
        with progress("Converting to FP16"):
            graph = serialise(to_fp16(simplified(candidate.graph), inputs), candidate.classes)
        made.contents["fp16"], run = graph, runner(graph, "fp16")
        error = check_graph(run, inputs, answers[None], "fp32", "fp16")
        made.rows.append(
            ("check fp16", f"within {error:.1e}", "its scores against the FP32 graph's")
        )
        made.other_sizes = agreeing_sizes(
            run, {size: answers[size] for size in sizes}, candidate.inputs, "fp16"
        )
    elif precision == "int8" and data is not None:
        graph, scored = _quantise(candidate, data)
        made.contents["int8"], run = graph, runner(graph)
        made.contents[MIXED] = serialise(
            int8_with_fp16(graph, inputs), candidate.classes, FP16_SCALES_OPSET
        )
        rounded = answers_by_size(run, sizes, candidate.inputs, candidate.classes)
        made.probes[logits_name("int8", None)], made.other_sizes = run(inputs), tuple(rounded)
        made.probes |= {logits_name("int8", size): logits for size, logits in rounded.items()}
    if precision != "fp32" and data is not None and predicted is not None:
        made.rows.append(
            _loss(
                candidate,
                made.contents[precision],
                precision,
                data.subset(scored),
                predicted[scored],
            )
        )
    extended, widths = zip(
        *(with_features(graph, inputs[:2]) for graph in made.contents.values()), strict=True
    )
    if widths[0] and len(set(widths)) == 1:
        made.contents, made.features = dict(zip(made.contents, extended, strict=True)), widths[0]
    if sizes:  # the input's shape no longer says what the full size is
        note = onnx.ModelProto()
        note.metadata_props.add(key="imgsz", value=str(list(candidate.preprocessing.size)))
        # Protocol buffers that are laid end to end read as one.
        made.contents = {
            name: graph + note.SerializeToString() for name, graph in made.contents.items()
        }
    return made


def _quantise(candidate: Candidate, data: LabelledSet) -> tuple[bytes, np.ndarray]:
    """The INT8 graph, and the images that had no part in its ranges."""
    order = np.random.RandomState(0).permutation(len(data))
    count = min(_RANGE_IMAGES, len(data) // 2)
    ranged = data.subset(order[:count])
    model = to_int8(
        candidate.graph, lambda: batches(ranged, candidate.preprocessing, "INT8 ranges"), count
    )
    return serialise(model, candidate.classes), np.sort(order[count:])


def _loss(
    candidate: Candidate, graph: bytes, precision: str, data: LabelledSet, before: np.ndarray
) -> Row:
    """Top-1 in a lower precision, against FP32's on the same images."""
    predicted = predict(
        runner(graph, precision), data, candidate.preprocessing, f"Scoring {precision}"
    )
    accuracy = float(np.mean(predicted == data.labels))
    lost = 100 * (np.mean(before == data.labels) - accuracy)
    worst = max(
        lost,
        100 * (balanced_accuracy(before, data.labels) - balanced_accuracy(predicted, data.labels)),
    )
    if worst > 1:
        safer = "fp16" if precision == "int8" else "fp32"
        message = (
            "%s loses %.1f points of plain or balanced accuracy on %d images. Consider "
            "--precision %s."
        )
        log.warning(message, precision.upper(), worst, len(data), safer)
    unseen = " not used for ranges" if precision == "int8" else ""
    origin = f"{len(data)} images{unseen}; {0 - lost:+.2f} points against fp32"
    return f"top-1 {precision}", f"{accuracy:.2%}", origin
