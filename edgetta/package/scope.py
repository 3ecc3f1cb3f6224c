"""Writing ONNX nodes as arithmetic."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Value:
    """A tensor in a graph. Arithmetic on it adds nodes to the branch that is being written."""

    __array_ufunc__ = None  # so that `array * value` comes here too

    def __init__(self, writer: "Writer", name: str) -> None:
        self.writer, self.name = writer, name

    def op(self, op_type: str, *others: Any, **attributes: Any) -> "Value":
        return self.writer.op(op_type, self, *others, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    def __gt__(self, other: Any) -> "Value":
        return self.op("Greater", other)

    def __lt__(self, other: Any) -> "Value":
        return self.op("Less", other)

    def sum(self, axis: int = -1) -> "Value":
        """Like the other reductions, this keeps the axis."""
        return self.op("ReduceSum", integers(axis))

    def max(self, axis: int = -1) -> "Value":
        return self.op("ReduceMax", axes=[axis])

    def min(self, axis: int = -1) -> "Value":
        return self.op("ReduceMin", axes=[axis])

    def mean(self, *axes: int) -> "Value":
        return self.op("ReduceMean", axes=axes or [-1])

    def argmax(self) -> "Value":
        return self.op("ArgMax", axis=-1)

    def take(self, indices: Any, axis: int = 0) -> "Value":
        return self.op("Gather", indices, axis=axis)

    def reshape(self, *shape: int) -> "Value":
        return self.op("Reshape", integers(*shape))

    def as_float(self) -> "Value":
        return self.op("Cast", to=onnx.TensorProto.FLOAT)


def integers(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int64)


class Writer:
    """Collects nodes. Constants belong to the outermost graph, and each is written once."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._known: dict[tuple[object, ...], Value] = {}
        self._names: Iterator[str] = map("v{:x}".format, itertools.count())

    def fresh(self) -> Value:
        return Value(self, next(self._names))

    def constant(self, content: Any) -> Value:
        """An array keeps an integer or boolean type. Anything else becomes float32."""
        array = np.asarray(content)
        if not isinstance(content, np.ndarray) or array.dtype == np.float64:
            array = array.astype(np.float32)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._known:
            self._known[key] = self.fresh()
            self.constants.append(numpy_helper.from_array(array, self._known[key].name))
        return self._known[key]

    def several(self, count: int, op_type: str, *inputs: Any, **attributes: Any) -> list[Value]:
        names = [(item if isinstance(item, Value) else self.constant(item)).name for item in inputs]
        outputs = [self.fresh() for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, names, [v.name for v in outputs], **attributes))
        return outputs

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def join(self, values: Sequence[Value], axis: int = 0) -> Value:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=axis)

    def either(
        self,
        condition: Value,
        then: Callable[[], list[Value]],
        otherwise: Callable[[], list[Value]],
    ) -> list[Value]:
        """An `If`, whose branches give float tensors."""
        outer, branches = self.nodes, {}
        for name, write in ("then_branch", then), ("else_branch", otherwise):
            self.nodes = []
            results = [value.op("Identity") for value in write()]
            outputs = [
                helper.make_tensor_value_info(v.name, onnx.TensorProto.FLOAT, None) for v in results
            ]
            branches[name] = helper.make_graph(self.nodes, self.fresh().name, [], outputs)
        self.nodes = outer
        return self.several(len(results), "If", condition.reshape(), **branches)
