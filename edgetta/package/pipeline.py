"""`edgetta package`: choose the policy, write its graph, check it against the runtime, and save."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import onnx
from msgspec.structs import replace
from onnx import helper

from edgetta import __version__
from edgetta.bundle.manifest import MANIFEST, Fitted, Manifest, Precision
from edgetta.bundle.read import StoredBundle
from edgetta.errors import EdgettaError
from edgetta.export.graphs.checks import IR_VERSION, OPSET
from edgetta.export.settings import parse_size
from edgetta.options.deploy import PackageOptions
from edgetta.outputs import Output
from edgetta.package.agreement import check_agreement
from edgetta.package.choice import choose_policy
from edgetta.package.deepstream import companions, config_text, engine_path, labels_text
from edgetta.package.graph import ModelGraph, write_graph
from edgetta.package.result import Package
from edgetta.package.tensorrt import numbers_of, trtexec_flags
from edgetta.policy.schema import Policy
from edgetta.policy.words import HOW_TO_CONFIRM, describe_policy
from edgetta.progress import progress
from edgetta.runtime.models import LoadedModels
from edgetta.text import printable, some

_LARGEST_SIDE = 8192


def write_package(bundle: StoredBundle, options: PackageOptions) -> Package:
    output, deepstream, overwrite = options.output, options.deepstream, options.overwrite
    size = parse_size(options.frame_size, "--frame-size", _LARGEST_SIDE)[1:]
    manifest = bundle.manifest
    _outputs(output, deepstream, overwrite)  # to fail before the work
    name, policy, fitted = choose_policy(bundle, options.policy, options.static or deepstream)
    precision = fitted.precision if fitted else "fp32"
    words, unconfirmed = _describe(policy, fitted, manifest), manifest.unconfirmed
    on_cpu: Precision = "int8" if precision == "int8" else "fp32"
    with (
        progress("Writing and checking the graph"),
        closing(LoadedModels(bundle, "cpu", on_cpu)) as models,
    ):
        checks, graphs = models.checks(fitted), _read_graphs(models, policy, precision)
        graph = write_graph(
            policy, checks, graphs, len(manifest.labels), size, unconfirmed, deepstream
        )
        if options.static or deepstream:
            _check_no_branches(graph)
        content = _serialise(graph, manifest, words)
        check_agreement(content, models, policy, checks, unconfirmed, size, precision)
    numbers = numbers_of(precision, (each.content for each in graphs.values()))
    engine, contents = engine_path(output, content), [content]
    if deepstream:
        texts = config_text(output, engine, size, numbers), labels_text(manifest.labels)
        contents += [text.encode() for text in texts]
    _write_all(_outputs(output, deepstream, overwrite), contents)
    config, label_file = companions(output) if deepstream else (None, None)
    return Package(
        path=output,
        policy=name,
        description=words,
        precision=precision,
        frame_size=size,
        classes=len(manifest.labels),
        pixel_range=manifest.pixel_range,
        trtexec_flags=trtexec_flags(numbers),
        engine=engine,
        config=config,
        label_file=label_file,
    )


def _outputs(path: Path, deepstream: bool, overwrite: bool) -> list[Output]:
    """The two forms are different kinds, since a config must not come to name the plain one."""
    if path.suffix.lower() != ".onnx" or (path.parent / MANIFEST).exists():
        raise EdgettaError(
            f"{path} is inside a bundle, or is not a .onnx file.",
            "Choose another name, such as parts.onnx.",
        )
    if not deepstream:
        return [Output(path, "plain package", overwrite)]
    config, labels = companions(path)
    return [
        Output(path, "DeepStream package", overwrite),
        Output(config, "DeepStream config", overwrite),
        Output(labels, "DeepStream label file", overwrite),
    ]


def _write_all(outputs: Sequence[Output], contents: Sequence[bytes]) -> None:
    """No file is replaced until every one has been written."""
    with ExitStack() as stack:
        for output, content in zip(outputs, contents, strict=True):
            stack.enter_context(output.writing()).write_bytes(content)


def _read_graphs(
    models: LoadedModels, policy: Policy, precision: Precision
) -> Mapping[str, ModelGraph]:
    """A second model that lacks the precision has the one that the runtime gives it."""
    graphs = {}
    for name in policy.models:
        bundle, model = models.models[name]
        own = precision if precision in model.graphs else models.backend(name).precision
        graphs[name] = ModelGraph(bundle.read(model.graphs[own]), model, models.correction(name))
    return graphs


def _describe(policy: Policy, fitted: Fitted | None, manifest: Manifest) -> str:
    shares, has_checks = (fitted.stage_shares, bool(fitted.checks)) if fitted else ((), False)
    words = describe_policy(replace(policy, stream=None), shares, has_checks, manifest.labels)
    if unconfirmed := manifest.unconfirmed_labels:
        words += (
            f" It never accepts {some(unconfirmed)}: an added class may take the other classes' "
            f"frames until a lesson confirms it. {HOW_TO_CONFIRM}"
        )
    if policy.usable or has_checks:
        return words
    return f"{words} Blank frames are accepted too: calibrate to turn them down."


def _check_no_branches(graph: onnx.GraphProto) -> None:
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        raise EdgettaError(
            "The model's own graph has a loop or a branch, so it cannot be static.",
            "Export it from a file with a dynamic batch.",
        )


def _serialise(graph: onnx.GraphProto, manifest: Manifest, words: str) -> bytes:
    model = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="edgetta",
        producer_version=__version__,
    )
    metadata = {"labels": _as_json(manifest.labels), "policy": words}
    if manifest.pixel_range:
        metadata["pixel_range"] = json.dumps(manifest.pixel_range)
    helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _as_json(labels: Sequence[str]) -> str:
    """Letters stay as they are, and whatever a terminal would obey is escaped."""
    text = json.dumps(labels, ensure_ascii=False)
    return "".join(c if printable(c) == c else f"\\u{ord(c):04x}" for c in text)
