"""Giving a graph a second output: the features that its last layer turns into scores."""

import numpy as np
import onnx_ir as ir

from edgetta.bundle.manifest import FEATURES, INPUT
from edgetta.export.graphs.editing import add, basic_session, inputs_of, parse, to_proto

_HEADS = ("Gemm", "MatMul", "Conv")
_MOST_FEATURES = 32_768


def with_features(graph: bytes, inputs: np.ndarray) -> tuple[bytes, int]:
    """The graph with `features` after its logits, and their number; or as it was, and 0."""
    model = parse(graph)
    head = last_layer(model.graph)
    if head is None:
        return graph, 0
    source = inputs_of(head)[0]
    if head.op_type == "Conv":
        source = add(model.graph, "GlobalAveragePool", source)
    features = add(
        model.graph, "Cast", add(model.graph, "Flatten", source), to=int(ir.DataType.FLOAT)
    )
    features.name, features.dtype = FEATURES, ir.DataType.FLOAT
    model.graph.outputs.append(features)
    session = basic_session(to_proto(model).SerializeToString())
    scores, found = session.run(None, {INPUT: inputs})
    if head.op_type == "Conv" and (inputs_of(head)[1].shape or [0])[0] not in (1, scores.shape[1]):
        return graph, 0  # it belongs to the backbone, and the head is of another kind
    rows, width = found.shape
    if rows != len(inputs) or not 2 <= width <= _MOST_FEATURES:
        return graph, 0
    features.shape = ir.Shape(["batch", width])
    return to_proto(model).SerializeToString(), width


def last_layer(graph: ir.Graph) -> ir.Node | None:
    """The last layer with fixed weights on the way from the image to the scores."""
    from_image = set(graph.inputs)
    for node in graph:
        if node.op_type != "Shape" and not from_image.isdisjoint(node.inputs):
            from_image.update(node.outputs)
    at = graph.outputs[0].producer()
    while at is not None and at.op_type not in ("Scan", "Loop", "If"):
        varying = [value for value in inputs_of(at) if value in from_image]
        if at.op_type in _HEADS and varying == [at.inputs[0]]:
            return at
        at = varying[0].producer() if varying else None
    return None
