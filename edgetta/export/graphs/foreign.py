"""Someone else's .onnx file, made into a bundle's graph: NCHW, any batch, one file, opset 17."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgetta.backends.cpu import cpu_session
from edgetta.bundle.manifest import FEATURES, INPUT, OUTPUT
from edgetta.errors import EdgettaError, brief
from edgetta.export.graphs.checks import (
    IR_VERSION,
    check_graph,
    check_weights_size,
    runner,
    serialise,
)
from edgetta.export.graphs.editing import (
    add,
    array_of,
    constant,
    inputs_of,
    parse,
    set_scores,
    simplified,
    to_proto,
)
from edgetta.export.graphs.opset import to_opset
from edgetta.export.options import ExportOptions
from edgetta.export.original import Original
from edgetta.export.settings import resolve
from edgetta.export.sizes import Resizable, sizes_to_try
from edgetta.text import get_logger

log = get_logger(__name__)


@dataclass(frozen=True)
class Foreign:
    graph: bytes  # cut down to one input and one output
    batch: int  # 0 where it is dynamic
    layout: str
    sides: tuple[int | str, ...]  # the graph's height and width, or a name for each that is free

    def run(self, inputs: np.ndarray) -> np.ndarray:
        """The file's own answers, an image at a time."""
        session = cpu_session(self.graph)
        images = inputs.transpose(0, 2, 3, 1) if self.layout == "nhwc" else inputs
        name, copies = session.get_inputs()[0].name, self.batch or 1
        try:
            found = [session.run(None, {name: np.stack([image] * copies)})[0] for image in images]
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise EdgettaError(
                f"The graph fails ({brief(error)}).", "Check --input-size."
            ) from error
        scores = np.stack([np.reshape(batch, (copies, -1))[0] for batch in found])
        if scores.dtype != np.float32 or scores.shape[1] not in (1, *found[0].shape):
            raise EdgettaError(
                f"The graph returns {found[0].dtype} {found[0].shape}.",
                "A classifier must return a float32 score for each class.",
            )
        return scores

    def convert(self, inputs: np.ndarray, expected: np.ndarray) -> ir.Model:
        """The same network with the bundle's input and output."""
        model, classes = to_opset(parse(self.graph)), expected.shape[1]
        if not self.batch:
            return self._wrap(model, classes)
        # Folding shows the constants that some exporters compute, but also fixes computed shapes.
        for prepare in parse, simplified:
            with contextlib.suppress(EdgettaError):
                batched = prepare(to_proto(model).SerializeToString())
                _free_batch(batched.graph, self.batch)
                self._wrap(batched, classes)
                check_graph(runner(serialise(batched, classes)), inputs, expected, "the file")
                return batched
        if self.batch > 1:
            raise EdgettaError(
                f"The graph works only for batches of {self.batch}.",
                "Write it again with a dynamic batch, or a batch of 1.",
            )
        log.warning(
            "A batch of 1 is built into the graph's layers, so it will run an image at a time, in "
            "a loop that TensorRT may refuse. For a GPU, write it again with a dynamic batch."
        )
        return self._wrap(_one_at_a_time(model), classes)

    def _wrap(self, model: ir.Model, classes: int) -> ir.Model:
        graph = model.graph
        images = first = ir.val(INPUT, ir.DataType.FLOAT, ["batch", 3, *self.sides])
        if self.layout == "nhwc":
            first = add(graph, "Transpose", images, perm=[0, 2, 3, 1])
        graph.inputs[0].replace_all_uses_with(first)
        graph.inputs[0] = images
        set_scores(
            graph, add(graph, "Reshape", graph.outputs[0], np.array([-1, classes], np.int64))
        )
        return model


def open_foreign(options: ExportOptions) -> Original:
    path = Path(options.model).expanduser()
    if options.checkpoint or options.weights:
        raise EdgettaError(
            f"{path} holds its own weights.", "Leave out --checkpoint and --weights."
        )
    model = _read(path)
    inputs = list(model.graph.inputs)
    sides = [side for value in inputs for side in value.shape or ()]
    dims = [max(0, side) if isinstance(side, int) else 0 for side in sides]
    layouts = [name for name, axis in (("nchw", 1), ("nhwc", 3)) if dims[axis:][:1] in ([3], [0])]
    if len(inputs) != 1 or len(dims) != 4 or not layouts:
        found = ", ".join(f"{value.name} {value.shape}" for value in inputs)
        raise EdgettaError(f"{path} must take one batch of 3-channel images, but takes {found}.")
    _check_float(path, model, inputs[0])
    stated = [name for name in layouts if dims[1 if name == "nchw" else 3]] or layouts
    layout = options.layout or stated[0]
    if layout not in layouts or (len(stated) > 1 and not options.layout):
        choices = " or ".join(f"--layout {name}" for name in layouts)
        shape = tuple(dim or "any" for dim in dims)
        raise EdgettaError(f"{path} takes {shape}.", f"Say where the channels are with {choices}.")
    size = (3, *(dims[2:] if layout == "nchw" else dims[1:3]))
    preprocessing, rows = resolve(options, [(path.name, {"input_size": size} if all(size) else {})])
    if all(size) and preprocessing.input_size != size:
        raise EdgettaError(
            f"{path} takes {size[1]}x{size[2]} images only.", "Leave --input-size out."
        )
    _keep_output(path, model.graph, options.output_name)
    model.ir_version = IR_VERSION
    rows.append(("layout", layout.upper(), "--layout" if options.layout else path.name))
    rows.append(("weights", "the model's own", path.name))
    foreign = Foreign(to_proto(model).SerializeToString(), dims[0], layout, preprocessing.size)

    def resizable() -> Resizable:
        if any(size[1:]):
            raise EdgettaError("its ONNX file fixes the size")
        free = replace(foreign, sides=("height", "width"))
        return Resizable(sizes_to_try(preprocessing.size), free.run, free.convert)

    return Original(path.name, preprocessing, rows, foreign.run, foreign.convert, resizable)


def _read(path: Path) -> ir.Model:
    try:
        proto = onnx.load(path, format="protobuf")
        model = ir.serde.deserialize_model(proto)
    except Exception as error:  # from the file system, protobuf or onnx's checker
        raise EdgettaError(
            f"Cannot read {path} as ONNX ({brief(error)}).",
            "Copy it again, with any external weights beside it.",
        ) from error
    check_weights_size(sum(tensor.ByteSize() for tensor in proto.graph.initializer))
    if not (proto.graph.output and proto.opset_import):
        raise EdgettaError(f"{path} holds no ONNX graph.", "Copy or write it again.")
    passes.RemoveInitializersFromInputsPass()(model)
    return model


def _check_float(path: Path, model: ir.Model, image: ir.Value) -> None:
    reduced = (ir.DataType.FLOAT16, ir.DataType.INT8)
    found = [
        image.dtype,
        *(w.dtype for w in model.graph.initializers.values() if w.dtype in reduced),
    ]
    if others := [kind for kind in found if kind != ir.DataType.FLOAT]:
        raise EdgettaError(
            f"{path} has {others[0]} input or weights.",
            "Give the float32 model; --precision makes the FP16 or INT8 graph from it.",
        )


def _keep_output(path: Path, graph: ir.Graph, name: str | None) -> None:
    if [output.name for output in graph.outputs] == [OUTPUT, FEATURES]:  # from another bundle
        name = name or OUTPUT
    matches = [output for output in graph.outputs if name in (None, output.name)]
    if len(matches) != 1:
        names = ", ".join(repr(output.name) for output in graph.outputs)
        raise EdgettaError(
            f"{path} has the outputs {names}.", "Name the class scores with --output-name."
        )
    graph.outputs.clear()
    graph.outputs.extend(matches)


def _free_batch(graph: ir.Graph, batch: int) -> None:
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


def _one_at_a_time(model: ir.Model) -> ir.Model:
    """Run the whole graph once for each image of the batch."""
    body = model.graph
    image, batch = (ir.val(name, ir.DataType.FLOAT) for name in ("image", "batch"))
    body.inputs[0].replace_all_uses_with(add(body, "Unsqueeze", image, np.array([0], np.int64)))
    body.inputs[0] = image
    graph = ir.Graph([batch], [], nodes=[], opset_imports=body.opset_imports, name="each_image")
    graph.outputs.append(add(graph, "Scan", batch, body=body, num_scan_inputs=1))
    return ir.Model(graph, ir_version=IR_VERSION)
