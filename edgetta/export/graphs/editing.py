"""Short ways to add to an ONNX graph with onnx-ir, and to look at the values inside it."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgetta.backends.cpu import cpu_session, session_options
from edgetta.bundle.manifest import OUTPUT
from edgetta.errors import EdgettaError


def parse(graph: bytes) -> ir.Model:
    return ir.serde.deserialize_model(onnx.load_from_string(graph))


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model in running order, with unique names and without what its outputs do not need."""
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():  # an edit may have changed its shape or type
                value.shape = value.type = None
    return ir.serde.serialize_model(model)


def constant(graph: ir.Graph, array: Any) -> ir.Value:
    names = (f"constant_{number}" for number in itertools.count(len(graph.initializers)))
    name = next(name for name in names if name not in graph.initializers)
    value = ir.Value(name=name, const_value=ir.tensor(np.asarray(array), name=name))
    graph.register_initializer(value)
    return value


def add(graph: ir.Graph, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
    """The output of a new node. Any input that is not a graph's value becomes a constant."""
    values = [item if isinstance(item, ir.Value) else constant(graph, item) for item in inputs]
    return ir.node(op, values, attributes, graph=graph).outputs[0]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, without the optional ones that it leaves out."""
    return [value for value in node.inputs if value is not None]


def array_of(value: ir.Value) -> np.ndarray | None:
    """A constant's content, or None for a value that is computed."""
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def has_branches(model: ir.Model) -> bool:
    """Whether the graph has an If or a loop."""
    return any(True for _ in model.graph.subgraphs())


def set_scores(graph: ir.Graph, value: ir.Value) -> None:
    """Make `value` the graph's first output, under the name that bundles give it."""
    graph.outputs[0].name = "scores"
    graph.outputs[0] = value
    value.name = OUTPUT


def basic_session(graph: bytes, save_to: str = "") -> Any:
    """A CPU session with only the optimisations that keep a graph in standard operators."""
    options = session_options()
    options.graph_optimization_level = type(options.graph_optimization_level).ORT_ENABLE_BASIC
    options.optimized_model_filepath = save_to
    return cpu_session(graph, options=options)


def simplified(graph: bytes) -> ir.Model:
    """The graph with its constants and batch norms folded."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        basic_session(graph, str(path))
        model = parse(path.read_bytes())
    if has_branches(model):
        raise EdgettaError(
            "The graph has a branch or a loop, which edgetta cannot convert to another precision.",
            "Use --precision fp32, or write it again with a dynamic batch and no control flow.",
        )
    passes.RemoveUnusedOpsetsPass()(model)
    return model


def observe(
    model: ir.Model, values: Iterable[ir.Value], batches: Iterable[np.ndarray]
) -> Iterator[dict[ir.Value, Any]]:
    """What these values hold, an image at a time, which bounds the memory that they take."""
    (images,), exposed = model.graph.inputs, ir.serde.serialize_model(model)
    inner = [value for value in values if value is not images]
    exposed.graph.output.extend(
        onnx.ValueInfoProto(name=value.name) for value in inner if not value.is_graph_output()
    )
    session = cpu_session(exposed.SerializeToString())
    for batch in batches:
        for image in batch[:, None]:
            found = session.run([value.name for value in inner], {images.name: image})
            yield {images: image, **dict(zip(inner, found, strict=False))}
