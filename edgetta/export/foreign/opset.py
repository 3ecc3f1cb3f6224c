"""Bringing someone else's graph to opset 17. The caller checks that its answers do not change."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgetta.errors import EdgettaError, brief
from edgetta.export.graphs.checks import OPSET, opset_of
from edgetta.export.graphs.editing import add, array_of, inputs_of, to_proto


def to_opset(model: ir.Model) -> ir.Model:
    written = opset_of(model)
    try:
        for node in list(model.graph):
            if node.op_type == "ImageScaler":  # from before ONNX 1.5; Custom Vision's files have it
                node.outputs[0].replace_all_uses_with(_image_scaler(model.graph, node))
        if model.functions:
            passes.InlinePass()(model)
        if written < OPSET:
            raised = onnx.version_converter.convert_version(to_proto(model), OPSET)
            model = ir.serde.deserialize_model(raised)
        elif written > OPSET:
            for node in list(model.graph):
                _lower(model.graph, node, written)
        model.opset_imports.clear()
        model.opset_imports[""] = OPSET
        for output in model.graph.outputs:  # the checker wants one, and a cut graph may have none
            output.shape = output.shape or ir.Shape([None, None])
        onnx.checker.check_model(to_proto(model))
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise EdgettaError(
            f"The graph (opset {written}) does not convert to standard opset {OPSET} operators, "
            f"which TensorRT 8.6 needs ({brief(error)}).",
            f"Write it again at opset {OPSET}.",
        ) from error
    return model


def _lower(graph: ir.Graph, node: ir.Node, written: int) -> None:
    """onnx's own converter has no way down for Gelu, Split, Pad, Resize or AveragePool."""
    if node.op_type == "Gelu":
        node.outputs[0].replace_all_uses_with(_gelu(graph, node), replace_graph_outputs=True)
    if node.domain or not onnx.defs.has(node.op_type, OPSET, ""):
        return  # the checker names it
    old, new = (onnx.defs.get_schema(node.op_type, version) for version in (OPSET, written))
    if "axes" in old.attributes and len(node.inputs) > old.max_input:  # it became an input
        if (given := node.inputs[-1]) is not None:
            if (axes := array_of(given)) is None:
                raise ValueError(f"{node.op_type} computes its axes")
            node.attributes.add(ir.AttrInt64s("axes", axes.ravel().tolist()))
        node.resize_inputs(len(node.inputs) - 1)
    for name in node.attributes.keys() - old.attributes.keys():
        value, default = node.attributes[name].value, new.attributes[name].default_value
        implied = name == "num_outputs" or (name == "dilations" and set(value) == {1})
        if implied or (default.type and value == ir.serde.deserialize_attribute(default).value):
            del node.attributes[name]


def _image_scaler(graph: ir.Graph, node: ir.Node) -> ir.Value:
    scale = np.float32(node.attributes.get_float("scale", 1.0))
    bias = np.array(node.attributes.get_floats("bias") or [0], np.float32)
    return add(graph, "Add", add(graph, "Mul", node.inputs[0], scale), bias[:, None, None])


def _gelu(graph: ir.Graph, node: ir.Node) -> ir.Value:
    def apply(op: str, value: ir.Value, number: float) -> ir.Value:
        return add(graph, op, value, np.float32(number))

    (x,) = inputs_of(node)
    if node.attributes.get_string("approximate") == "tanh":
        inner = add(graph, "Add", x, apply("Mul", apply("Pow", x, 3), 0.044715))
        curve = add(graph, "Tanh", apply("Mul", inner, math.sqrt(2 / math.pi)))
    else:
        curve = add(graph, "Erf", apply("Div", x, math.sqrt(2)))
    return apply("Mul", add(graph, "Mul", x, apply("Add", curve, 1)), 0.5)
