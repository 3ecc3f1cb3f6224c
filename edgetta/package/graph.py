"""`policy.decide` as nodes: stages, with each gate an `If`, and then the verdict."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgetta.bundle.manifest import FEATURES, OUTPUT, Model
from edgetta.imaging.filters import with_pass_order
from edgetta.imaging.views import Size, fitted_as
from edgetta.package.checks import passes_checks
from edgetta.package.evidence import TINY, fuse, is_stressed, log_softmax, one_hot
from edgetta.package.network import Subgraph
from edgetta.package.quality import is_usable
from edgetta.package.scope import Value, Writer, integers
from edgetta.package.views import FrameInput, Resized
from edgetta.policy.checks import Checks
from edgetta.policy.correction import Correction
from edgetta.policy.schema import Policy, Route
from edgetta.policy.verdict import threshold

FRAME = "frame"
_FP32_ROUNDING = 2.0**-22  # of a probability near 1


class ModelGraph(NamedTuple):
    content: bytes
    model: Model
    correction: Correction | None = None


class _Path(NamedTuple):
    """What is known on the way to a branch."""

    log_probs: list[Value]  # of each stage's views
    resized: Resized
    passes: float = 0.0
    mix: Value | None = None
    stable_count: Value | None = None  # stable stages in a row


def write_graph(
    policy: Policy,
    checks: Checks | None,
    models: Mapping[str, ModelGraph],
    classes: int,
    size: Size,
    never_accepted: Sequence[int],
    deepstream: bool,
) -> onnx.GraphProto:
    writer = Writer()
    if deepstream:
        frame = helper.make_tensor_value_info(FRAME, TensorProto.FLOAT, (1, 3, *size))
        # nvinfer makes the batch dynamic before it builds, even for a batch of one.
        planes = Value(writer, FRAME).reshape(1, 3, *size)
    else:
        frame = helper.make_tensor_value_info(FRAME, TensorProto.UINT8, (1, *size, 3))
        planes = Value(writer, FRAME).as_float().op("Transpose", perm=[0, 3, 1, 2])
    stages = _Stages(policy, checks, models, classes, FrameInput(planes, size), writer)
    scores, passes = stages.run(0, _Path([], {}))
    if policy.priors:
        scores = scores + np.log(policy.priors)
    probs = scores.op("Softmax", axis=-1)
    if policy.costs:
        index = (scores + np.log(policy.costs)).argmax()
    else:
        index = (stages.first_logits if policy.keep_label else scores).argmax()
    chosen = one_hot(index, classes)
    accepted = _is_sure(probs, chosen, threshold(policy, cut_short=False))
    if never_accepted:
        barred = chosen * np.isin(range(classes), never_accepted).astype(float)
        accepted = accepted.op("And", barred.sum() < 0.5)
    for passed in stages.inspections:
        accepted = accepted.op("And", passed)
    if deepstream:
        shown = accepted.op("Where", _with_chosen_on_top(probs, chosen), 0)
        outputs = [_output("probs", shown, TensorProto.FLOAT, 1, classes)]
    else:
        outputs = [
            _output("probs", probs, TensorProto.FLOAT, 1, classes),
            _output("index", index, TensorProto.INT64, 1),
            _output("accepted", accepted, TensorProto.BOOL, 1),
            _output("passes", passes, TensorProto.FLOAT, 1),
        ]
    return helper.make_graph(writer.nodes, "edgetta", [frame], outputs, writer.constants)


def _is_sure(probs: Value, chosen: Value, accept_from: float) -> Value:
    """False for NaN too. FP16 has few digits near 1, so there the others' sum is tested too."""
    own = probs * chosen
    sure = own.sum().op("GreaterOrEqual", accept_from)
    if accept_from < 0.5:
        return sure
    return sure.op("And", (probs - own).sum() < 1 - accept_from + _FP32_ROUNDING)


def _with_chosen_on_top(probs: Value, chosen: Value) -> Value:
    """nvinfer takes the highest, so a class that is likelier than the cheapest guess becomes 0."""
    confidence = (probs * chosen).sum()
    return (probs < confidence).op("Where", probs, chosen * confidence.op("Max", TINY))


def _output(name: str, value: Value, kind: int, *shape: int) -> onnx.ValueInfoProto:
    value.reshape(*shape)
    value.writer.nodes[-1].output[0] = name
    return helper.make_tensor_value_info(name, kind, shape)


class _Stages:
    first_logits: Value

    def __init__(
        self,
        policy: Policy,
        checks: Checks | None,
        models: Mapping[str, ModelGraph],
        classes: int,
        frame: FrameInput,
        writer: Writer,
    ) -> None:
        self._policy, self._checks, self._classes = policy, checks, classes
        self._frame, self._writer = frame, writer
        self.inspections: list[Value] = []  # whether the first view passed each
        self._models = {
            name: (Subgraph(writer, each.content), each) for name, each in models.items()
        }

    def run(self, index: int, path: _Path) -> list[Value]:
        """The tempered scores and the passes of a frame that gets to this stage."""
        policy, stage, resized = self._policy, self._policy.stages[index], dict(path.resized)
        network, (_, model, correction) = self._models[stage.model]
        settings = fitted_as(with_pass_order(model.preprocessing), policy.fit, stage.size)
        images = self._frame.views(stage.views, settings, resized)
        logits, features = network(images, OUTPUT, FEATURES, in_branch=index > 0)
        if model.output_order:
            logits = logits.take(integers(*model.output_order), 1)
        if correction:
            if model.outputs:
                added = np.ones((1, self._classes - model.outputs))
                logits = self._writer.join([logits, logits.mean() * added], 1)
            logits = logits + features.op("MatMul", correction.weight.T) + correction.bias
        if not index:
            self.first_logits = logits.take(integers(0))
            if policy.usable:
                kept = self._frame.kept(stage.views[0], settings)
                self.inspections.append(
                    is_usable(policy.usable, images, self.first_logits, settings, kept)
                )
            if checks := self._checks:
                self.inspections.append(passes_checks(checks, images, logits, features, settings))
        each = [*path.log_probs, log_softmax(logits / stage.model_temperature)]
        log_probs = self._writer.join(each)
        mix, deficit = fuse(log_probs, stage.weights, stage.pool, self._classes, policy.keep_label)
        stable_count = path.stable_count
        if stage.epsilon and path.mix:
            steady = (
                (mix.op("Exp") - path.mix.op("Exp")).op("Abs").sum() < stage.epsilon
            ).as_float()
            stable_count = steady * (stable_count + 1) if stable_count else steady
        path = _Path(
            each, resized, path.passes + len(stage.views) * stage.pass_cost, mix, stable_count
        )

        def stop() -> list[Value]:
            softened = mix * (deficit * -stage.disagreement_softening).op("Exp") if deficit else mix
            return [softened / stage.temperature, self._writer.constant([path.passes])]

        def route(routes: Sequence[Route]) -> list[Value]:
            if not routes:
                return stop()
            onward = partial(self.run, routes[-1].stage, path)
            if routes[-1].above is None:
                return onward()
            stressed = is_stressed(
                stage, routes[-1].above, mix, log_probs, self._classes, policy.stress_costs
            )
            return self._writer.either(stressed, onward, partial(route, routes[:-1]))

        if stage.epsilon and stage.routes and stable_count:
            return self._writer.either(
                stable_count < policy.patience, partial(route, stage.routes), stop
            )
        return route(stage.routes)
