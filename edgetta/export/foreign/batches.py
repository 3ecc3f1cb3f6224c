"""Making a graph that was written for one batch size take any."""

import numpy as np
import onnx_ir as ir

from edgetta.export.graphs.checks import IR_VERSION
from edgetta.export.graphs.editing import add, array_of, constant, inputs_of


def free_batch(graph: ir.Graph, batch: int) -> None:
    """Undo the usual traces of a fixed batch: constant shapes, and a class token's one row."""
    for node in list(graph):
        if node.op_type not in ("Reshape", "Concat"):
            continue
        arrays = enumerate(map(array_of, inputs_of(node)))
        fixed = {index: array for index, array in arrays if array is not None}
        if node.op_type == "Concat":
            for index, array in fixed.items():
                if array.ndim > 1 and len(array) == batch:
                    rows = add(graph, "Shape", graph.inputs[0], end=1)
                    shape = add(graph, "Concat", rows, np.ones(array.ndim - 1, np.int64), axis=0)
                    node.replace_input_with(index, add(graph, "Expand", array[:1], shape))
        elif list(fixed) == [1] and fixed[1].size and fixed[1][0] > 0:
            sides = np.append(0 if -1 in fixed[1] else -1, fixed[1][1:]).astype(np.int64)
            node.replace_input_with(1, constant(graph, sides))
            node.attributes.clear()  # with allowzero, 0 would not mean "as the input"


def one_at_a_time(model: ir.Model) -> ir.Model:
    """Run the whole graph once for each image of the batch."""
    body = model.graph
    image, batch = (ir.val(name, ir.DataType.FLOAT) for name in ("image", "batch"))
    body.inputs[0].replace_all_uses_with(add(body, "Unsqueeze", image, np.array([0], np.int64)))
    body.inputs[0] = image
    graph = ir.Graph([batch], [], nodes=[], opset_imports=body.opset_imports, name="each_image")
    graph.outputs.append(add(graph, "Scan", batch, body=body, num_scan_inputs=1))
    return ir.Model(graph, ir_version=IR_VERSION)
