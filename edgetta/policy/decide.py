"""The decision: when a frame gets another look, and what its answer is.

A policy is a tree of stages, each a batch of looks. Every frame gets the first stage. After a
stage, a frame's looks so far are mixed, and its stress says how unsure that mix is. It then

- stops as "stable", if the last few stages have hardly changed the mix;
- goes on to another stage, if its stress is over the threshold of a route to it;
- or else stops: as "confident" if there were routes, and as "exhausted" if there were none.

`decide` runs no model and reads no clock. It yields a `Request` for each stage that some frames
have reached, and is resumed with the outputs. Whoever drives it may allow a frame only some of a
stage's looks, or none, as a deadline does. Such a frame stops there, with what it has.

Stills, boxes, streams and replayed logits all go through it. `package` restates it as ONNX nodes.
"""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from edgetta.columns import repeated, row_numbers
from edgetta.imaging.quality import Inspect
from edgetta.policy.answers import CONFIDENT, DEADLINE, EXHAUSTED, STABLE, Decisions
from edgetta.policy.checks import Checks, Inspection
from edgetta.policy.fusion import Mix, log_softmax, mix_looks, temper
from edgetta.policy.looks import Outputs, Reply, Request
from edgetta.policy.schema import Policy, Stage
from edgetta.policy.stress import stage_stress
from edgetta.policy.verdict import cheapest_labels, inspect, judge, threshold, wanted_outputs

Steps = Generator[Request, list[Reply], Decisions]


class _Frames(NamedTuple):
    """Frames that have had the same looks."""

    rows: np.ndarray
    logits: np.ndarray  # (frames, looks, classes)
    mix: Mix
    stress: np.ndarray
    stable_stage_count: np.ndarray
    first_stress: np.ndarray
    inspection: Inspection
    passes: float
    stage: int  # the last that gave them a look

    def take(self, at: Any) -> "_Frames":
        return self._replace(
            rows=self.rows[at],
            logits=self.logits[at],
            mix=self.mix.take(at),
            stress=self.stress[at],
            stable_stage_count=self.stable_stage_count[at],
            first_stress=self.first_stress[at],
            inspection=self.inspection.take(at),
        )

    def split(self, mask: np.ndarray) -> tuple[Any, Any]:
        """The frames inside the mask and those outside it; None for no frames."""
        count = np.count_nonzero(mask)
        if count in (0, len(mask)):
            return (self, None) if count else (None, self)
        return self.take(mask), self.take(~mask)


def decide(policy: Policy, rows: np.ndarray, checks: Checks | None = None) -> Steps:
    """Answer the frames that `rows` names, in that order."""
    places = row_numbers(len(rows))
    finished: list[tuple[np.ndarray, Decisions]] = []
    waiting: dict[int, Any] = {0: None}
    while waiting:
        index = min(waiting)
        earlier, stage = waiting.pop(index), policy.stages[index]
        looks = stage.looks
        if index:
            request = Request(
                index, looks, rows[earlier.rows], Inspect.NOTHING, earlier.stress, earlier.passes
            )
        else:
            request = Request(0, looks, rows, wanted_outputs(policy, checks), None, 0.0)
        for some, outputs, stop in (yield request):
            if index:
                frames = earlier if some is None else earlier.take(some)
                frames = _add_looks(policy, index, frames, outputs) if outputs else frames
            else:
                assert outputs
                frames = _first_looks(policy, checks, places if some is None else some, outputs)
            share = outputs.logits.shape[1] / len(looks) if outputs else 0
            if share == 1:
                finished += _route(policy, frames, waiting)
                continue
            # Part of a stage takes a temperature between that of the stage before and its own.
            before = policy.stages[earlier.stage if index else 0].forced_temperature
            temperature = before ** (1 - share) * stage.forced_temperature**share
            finished.append(_answer(policy, frames, temperature, stop))
    if finished[0][0] is places:
        return finished[0][1]
    order = np.argsort(np.concatenate([at for at, _ in finished]))
    return Decisions.join([answers for _, answers in finished]).take(order)


def _route(
    policy: Policy, frames: Any, waiting: dict[int, Any]
) -> Iterator[tuple[np.ndarray, Decisions]]:
    """After a whole stage: answer the frames that stop, and put the others in `waiting`."""
    stage = policy.stages[frames.stage]
    if stage.epsilon and stage.routes:
        stable, frames = frames.split(frames.stable_stage_count >= policy.patience)
        if stable:
            yield _answer(policy, stable, stage.temperature, STABLE)
    for route in stage.routes[::-1]:
        if frames and route.above is None:
            waiting[route.stage], frames = frames, None
        elif frames:
            going_on, frames = frames.split(frames.stress > route.above)
            if going_on:
                waiting[route.stage] = going_on
    if frames:
        yield _answer(policy, frames, stage.temperature, CONFIDENT if stage.routes else EXHAUSTED)


def _first_looks(
    policy: Policy, checks: Checks | None, rows: np.ndarray, outputs: Outputs
) -> _Frames:
    stage = policy.stages[0]
    logits = _on_one_scale(outputs, stage)
    mix = mix_looks(logits, stage.weights, stage.pool, policy.keep_label)
    stress = stage_stress(stage, mix, logits, policy.stress_costs)
    passes = logits.shape[1] * stage.pass_cost
    inspection, stable = inspect(outputs, policy, checks), repeated(0, len(rows))
    return _Frames(rows, logits, mix, stress, stable, stress, inspection, passes, 0)


def _on_one_scale(outputs: Outputs, stage: Stage) -> np.ndarray:
    temperature = stage.model_temperature
    return outputs.logits if temperature == 1 else outputs.logits / temperature


def _add_looks(policy: Policy, index: int, frames: _Frames, outputs: Outputs) -> _Frames:
    stage, added = policy.stages[index], outputs.logits.shape[1]
    logits = np.concatenate([frames.logits, _on_one_scale(outputs, stage)], 1)
    mix = mix_looks(logits, stage.weights, stage.pool, policy.keep_label)
    stress, stable = frames.stress, frames.stable_stage_count
    if stage.routes and added == len(stage.views):
        stress = stage_stress(stage, mix, logits, policy.stress_costs)
    if stage.epsilon:
        now, before = (np.exp(log_softmax(each.scores)) for each in (mix, frames.mix))
        stable = np.where(np.abs(now - before).sum(axis=1) < stage.epsilon, stable + 1, 0)
    first = frames.first_stress, frames.inspection
    passes = frames.passes + added * stage.pass_cost
    return _Frames(frames.rows, logits, mix, stress, stable, *first, passes, index)


def _answer(
    policy: Policy, frames: _Frames, temperature: Any, stop: int
) -> tuple[np.ndarray, Decisions]:
    mix, (novelty, reason), count = frames.mix, frames.inspection, len(frames.rows)
    label = frames.logits[:, 0].argmax(1) if policy.keep_label else mix.top
    softening = policy.stages[frames.stage].disagreement_softening
    if softening and mix.kept_label_deficit is not None:
        temperature = temperature * np.exp(softening * mix.kept_label_deficit)[:, None]
    probs = temper(mix.scores, temperature, label)
    if policy.priors:
        probs *= np.array(policy.priors, np.float32)
        probs /= probs.sum(axis=1, keepdims=True)
    if policy.costs or policy.priors:
        label = cheapest_labels(probs, policy.costs or [1.0])
    if accept_from := threshold(policy, cut_short=stop >= DEADLINE):
        reason = judge(probs, label, accept_from, reason)
    passes, stage = repeated(frames.passes, count), repeated(frames.stage, count)
    stops, age = repeated(stop, count), repeated(0, count)
    return frames.rows, Decisions(
        probs, label, frames.first_stress, passes, stage, stops, reason, novelty, age
    )
