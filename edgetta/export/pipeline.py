"""`edgetta export`: from a model to a checked bundle."""

import re
from pathlib import Path
from typing import cast

import numpy as np

from edgetta.bundle.manifest import FORMAT_VERSION, File, Manifest, Model, Precision
from edgetta.bundle.write import describe, to_npz
from edgetta.data.sets import LabelledSet, open_set
from edgetta.errors import EdgettaError, require
from edgetta.export.candidate import Candidate, in_own_order, make_candidate, open_original
from edgetta.export.classes import Naming, check_label_options, possible_namings, settle
from edgetta.export.commit import check_destination, commit
from edgetta.export.graphs.checks import Run
from edgetta.export.graphs.counting import count_multiply_adds
from edgetta.export.graphs.ends import probabilities
from edgetta.export.graphs.maps import maps_patch
from edgetta.export.precisions import MIXED, Graphs, make_graphs
from edgetta.export.result import ExportResult, Row
from edgetta.export.rivals import check_preprocessing
from edgetta.export.scoring import balance_row, describe_fitting, is_clearly_better, predict
from edgetta.imaging.filters import with_pass_order
from edgetta.imaging.views import size_name
from edgetta.options.export import ExportOptions
from edgetta.policy.schema import MAIN
from edgetta.replay.chance import check_above_chance
from edgetta.replay.metrics import ClassScore, balanced_accuracy, class_scores
from edgetta.text import get_logger

log = get_logger(__name__)


def export_bundle(options: ExportOptions) -> ExportResult:
    """Export, check and commit a bundle. Nothing is written unless every check passes."""
    source = options.model_name
    folder = options.output or Path("engines", re.sub(r"[^\w.-]+", "-", source).strip(".-"))
    precision = cast(Precision, options.precision)
    check_destination(folder, options.overwrite)
    if precision == "int8" and options.data is None:
        raise EdgettaError("--precision int8 takes its ranges from real images.", "Give --data.")
    check_label_options(options)
    require("onnxruntime", "cpu")
    original = open_original(options)
    data = None
    if options.data is not None:
        data = open_set(options.data, original.pixel_range, "val", options.split)
    if precision == "int8" and data is not None and len(data) < 2:
        raise EdgettaError(
            "--precision int8 needs two images or more in --data; a few hundred is best."
        )
    candidate = make_candidate(options, original)
    namings = possible_namings(options, candidate.original.naming, candidate.classes, data)
    naming, predicted = namings[0], None
    scores: list[Row] = []
    classes: list[ClassScore] = []
    if data is not None:
        naming, scores, predicted = _score(options, candidate, namings, data)
        data = data.aligned(naming.labels, naming.aliases)
        classes = class_scores(predicted, data.labels, naming.labels)
    made = make_graphs(candidate, precision, data, predicted)
    manifest, contents = _as_bundle(candidate, made, naming, source, precision)
    commit(folder, manifest, contents, options.overwrite)
    rows = [
        *candidate.rows,
        ("classes", str(candidate.classes), naming.origin),
        *scores,
        *made.rows,
        *_ability_rows(manifest.main, candidate.original.name),
    ]
    return ExportResult(folder, rows, (describe_fitting(candidate.preprocessing, data),), classes)


def _as_bundle(
    candidate: Candidate, made: Graphs, naming: Naming, source: str, precision: Precision
) -> tuple[Manifest, dict[File, bytes]]:
    contents: dict[File, bytes] = {}

    def keep(name: str, content: bytes) -> File:
        file = describe(name, content)
        contents[file] = content
        return file

    files = {
        name: keep("model.onnx" if name == "fp32" else f"model.{name}.onnx", graph)
        for name, graph in made.contents.items()
    }
    lost_sizes = "" if made.other_sizes else f"its {precision} graph is wrong at other sizes"
    maps = made.features and maps_patch(made.contents["fp32"], candidate.inputs())
    model = Model(
        candidate.original.source or source,
        with_pass_order(candidate.preprocessing),
        {"fp32": files["fp32"], precision: files[precision]},
        keep("probes.npz", to_npz(made.probes)),
        precision,
        features=made.features,
        int8_fp16=files.get(MIXED),
        sizes=(candidate.preprocessing.size, *made.other_sizes) if candidate.other_sizes else (),
        why_one_size=candidate.why_one_size or lost_sizes,
        multiply_adds=count_multiply_adds(candidate.graph, candidate.inputs()),
        maps=keep("maps.bin", maps) if maps else None,
    )
    digests = candidate.original.digests
    training = keep("training-images.bin", digests) if digests else None
    manifest = Manifest(
        FORMAT_VERSION,
        naming.labels,
        {MAIN: model},
        naming.aliases,
        training_images=training,
        pixel_range=candidate.original.pixel_range,
    )
    return manifest, contents


def _ability_rows(model: Model, original: str) -> list[Row]:
    found = "what the last layer reads, for" if model.features else "no last layer was found, so no"
    sizes = ", ".join(map(size_name, model.other_sizes)) or "none"
    heat = (
        ("activation", "the last layer reads pooled feature maps, so one pass shows where")
        if model.maps
        else ("occlusion", "no last layer reads pooled feature maps, so each takes many passes")
    )
    return [
        ("features", str(model.features), f"{found} teach or --reject-unknown"),
        ("heat maps", *heat),
        ("other input sizes", sizes, model.why_one_size or f"each checked against {original}"),
    ]


def _score(
    options: ExportOptions, candidate: Candidate, namings: list[Naming], data: LabelledSet
) -> tuple[Naming, list[Row], np.ndarray]:
    """The naming that the data bears out, the top-1 rows, and FP32's label for each image."""
    namings[0].truth(data)  # classes that do not match fail before the slow part
    predicted = predict(candidate.run, data, candidate.preprocessing, "Scoring fp32")
    naming = settle(namings, data, predicted)
    truth = naming.truth(data)
    own = balanced_accuracy(predicted, truth)
    rows = [("top-1 fp32", f"{np.mean(predicted == truth):.2%}", f"{len(data)} images")]
    rows.append(balance_row(predicted, truth, naming.labels))
    for weights, run in candidate.original.other_weights.items():

        def run_other(inputs: np.ndarray, run: Run = run) -> np.ndarray:
            return probabilities(
                run(in_own_order(inputs, candidate.channel_order)), candidate.original_gives
            )

        other = predict(run_other, data, candidate.preprocessing, f"Scoring {weights}")
        rows.append(
            (f"top-1 {weights} weights", f"{np.mean(other == truth):.2%}", "torch; not exported")
        )
        if (theirs := balanced_accuracy(other, truth)) > own + 0.01:
            found = f"--weights {weights} scores {theirs:.1%}, against {own:.1%} for those taken."
            if options.weights is None and is_clearly_better(other == truth, predicted == truth):
                raise EdgettaError(found, "Choose with --weights plain or --weights ema.")
            log.warning("%s", found)
    rows.append(check_preprocessing(options, candidate, data, truth, predicted))
    check_above_chance(predicted, truth, candidate.classes, data.samples)
    return naming, rows, predicted
