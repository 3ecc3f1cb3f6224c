"""`policy.decide` as nodes: stages, with each gate an `If`, and then the verdict."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgetta.bundle.manifest import FEATURES, OUTPUT
from edgetta.imaging.views import Preprocessing, Size, fitted_as
from edgetta.package.checks import passes_checks
from edgetta.package.evidence import fuse, log_softmax, stress
from edgetta.package.network import Network
from edgetta.package.scope import Value, Writer, integers
from edgetta.package.views import FrameInput, Resized
from edgetta.policy.checks import Checks
from edgetta.policy.schema import Policy, Route
from edgetta.policy.verdict import threshold

FRAME = "frame"
OUTPUTS = ("probs", "index", "accepted", "passes")


class _Path(NamedTuple):
    """What is known on the way to a branch."""

    log_probs: list[Value]  # of each stage's views
    resized: Resized
    passes: float = 0.0
    mix: Value | None = None
    calm: Value | None = None  # stable stages in a row


def write_graph(
    policy: Policy,
    checks: Checks | None,
    models: Mapping[str, tuple[bytes, Preprocessing]],
    classes: int,
    size: Size,
) -> onnx.GraphProto:
    writer = Writer()
    stages = _Stages(
        policy, checks, models, classes, FrameInput(Value(writer, FRAME), size), writer
    )
    probs, passes = stages.run(0, _Path([], {}))
    if policy.costs:
        index = (probs * np.array(policy.costs)).argmax()
    else:
        index = (stages.first_logits if policy.keep_label else probs).argmax()
    accepted = probs.op("GatherElements", index, axis=1).op(
        "GreaterOrEqual", threshold(policy, cut_short=False)
    )
    if stages.usable:
        accepted = accepted.op("And", stages.usable)
    kinds = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL, TensorProto.FLOAT
    outputs = []
    for name, value, kind in zip(OUTPUTS, (probs, index, accepted, passes), kinds, strict=True):
        shape = (1, classes) if value is probs else (1,)
        value.reshape(*shape)
        writer.nodes[-1].output[0] = name
        outputs.append(helper.make_tensor_value_info(name, kind, shape))
    frame = helper.make_tensor_value_info(FRAME, TensorProto.UINT8, (1, *size, 3))
    return helper.make_graph(writer.nodes, "edgetta", [frame], outputs, writer.constants)


class _Stages:
    first_logits: Value
    usable: Value | None = None  # what the checks say

    def __init__(
        self,
        policy: Policy,
        checks: Checks | None,
        models: Mapping[str, tuple[bytes, Preprocessing]],
        classes: int,
        frame: FrameInput,
        writer: Writer,
    ) -> None:
        self._policy, self._checks, self._classes = policy, checks, classes
        self._frame, self._writer = frame, writer
        self._models = {
            name: (Network(writer, graph), settings) for name, (graph, settings) in models.items()
        }

    def run(self, index: int, path: _Path) -> list[Value]:
        """The probabilities and the passes of a frame that gets to this stage."""
        policy, stage, resized = self._policy, self._policy.stages[index], dict(path.resized)
        network, settings = self._models[stage.model]
        settings = fitted_as(settings, policy.fit, stage.size)
        images = self._frame.views(stage.views, settings, resized)
        logits, features = network(images, OUTPUT, FEATURES, in_branch=index > 0)
        if not index:
            self.first_logits = logits.take(integers(0))
            if self._checks:
                self.usable = passes_checks(self._checks, images, logits, features, settings)
        each = [*path.log_probs, log_softmax(logits)]
        log_probs = self._writer.join(each)
        mix, denial = fuse(log_probs, stage.weights, stage.pool, self._classes, policy.keep_label)
        calm = path.calm
        if stage.epsilon and path.mix:
            steady = (
                (mix.op("Exp") - path.mix.op("Exp")).op("Abs").sum() < stage.epsilon
            ).as_float()
            calm = steady * (calm + 1) if calm else steady
        path = _Path(each, resized, path.passes + len(stage.views) * stage.pass_cost, mix, calm)

        def stop() -> list[Value]:
            temperature = (
                (denial * stage.doubt).op("Exp") * stage.temperature
                if denial
                else stage.temperature
            )
            return [
                (mix / temperature).op("Softmax", axis=-1),
                self._writer.constant([path.passes]),
            ]

        def route(routes: Sequence[Route]) -> list[Value]:
            if not routes:
                return stop()
            onward = partial(self.run, routes[-1].stage, path)
            if routes[-1].above is None:
                return onward()
            level = stress(stage, mix, log_probs, self._classes, policy.costs)
            return self._writer.either(
                level > routes[-1].above, onward, partial(route, routes[:-1])
            )

        if stage.epsilon and stage.routes and calm:
            return self._writer.either(calm < policy.patience, partial(route, stage.routes), stop)
        return route(stage.routes)
