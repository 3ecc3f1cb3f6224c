"""From regions to predictions: one policy on loaded models, under the limits."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from edgetta.columns import row_numbers
from edgetta.imaging.boxes import Regions
from edgetta.imaging.change import as_rgb
from edgetta.imaging.quality import Inspect
from edgetta.policy.answers import DRIFT, UNSURE, Decisions
from edgetta.policy.decide import decide
from edgetta.policy.drift.monitor import DriftMonitor
from edgetta.policy.drift.stand_ins import needed_outputs
from edgetta.policy.looks import Look, Outputs
from edgetta.policy.words import HOW_TO_CONFIRM
from edgetta.runtime.driver import drive
from edgetta.runtime.inputs import InputReader, limit
from edgetta.runtime.limits.admission import Admission
from edgetta.runtime.limits.costs import Clock, Costs, time_batches
from edgetta.runtime.limits.governor import Governor
from edgetta.runtime.models import LoadedModels
from edgetta.runtime.prediction import predictions
from edgetta.runtime.runner import Runner, views_by_model
from edgetta.runtime.stats import Recorder
from edgetta.runtime.tracks import Tracks
from edgetta.runtime.turns import Turns
from edgetta.text import get_logger

log = get_logger(__name__)

_SPARE_SHARE = 0.08  # of the deadline, kept back when the last few boxes are squeezed in
_TRACKS_AT_ONCE = 64  # that a stream compares between two looks at the clock, with `skip`


class Call(NamedTuple):
    start: float  # on the clock
    allowed_ms: float
    may_skip: bool

    @property
    def has_deadline(self) -> bool:
        return self.allowed_ms < math.inf


class CallSettings(NamedTuple):
    """What `load` was given, beside where to run."""

    policy: str | None
    deadline_ms: float | None
    max_passes: float | None
    max_mean_passes: float | None
    clock: Clock


class Answerer:
    """One version of a bundle at work. A classifier shares it with its streams.

    `turns` and `recorder` outlive it, when the classifier reloads.
    """

    def __init__(
        self,
        models: LoadedModels,
        settings: CallSettings,
        turns: Turns,
        recorder: Recorder,
    ) -> None:
        policy_name, deadline_ms, max_passes, max_mean_passes, clock = settings
        self._deadline_ms = limit("deadline_ms", deadline_ms, 0)
        self.models, self._clock, self.labels = models, clock, models.bundle.manifest.labels
        self.policy, self.fitted = models.policy(policy_name)
        self._checks, self._views = models.checks(self.fitted), views_by_model(self.policy.looks)
        self.inputs = InputReader(models, self.policy.fit, turns)
        self.drift = models.drift_monitor(self.fitted)
        self._first_look = self.policy.looks[0]
        limits_misses = bool(self.fitted and self.fitted.wanted_max_miss)  # even if not certified
        self._promises = self.policy.accept_above is not None or limits_misses
        # A class that `teach` added from a few photos draws the frames of an unfamiliar camera.
        self._first_added = models.bundle.manifest.first_added
        waiting = models.bundle.manifest.unconfirmed
        self._unconfirmed = np.isin(range(len(self.labels)), waiting) if waiting else None
        first_pass = self.policy.stages[0].pass_cost
        most_passes = limit("max_passes", max_passes, first_pass)
        mean_passes = limit("max_mean_passes", max_mean_passes, first_pass)
        governor = Governor(mean_passes, first_pass) if mean_passes < math.inf else None
        runs = 1 if deadline_ms is None else 3  # one warms a network up, and gives a rough time
        networks = dict.fromkeys(stage.network for stage in self.policy.stages)
        costs = Costs({network: time_batches(models, network, runs) for network in networks})
        self._admission = Admission(self.policy, costs, clock, most_passes, governor)
        self.recorder, self.turns = recorder, turns
        self._said: set[str] = set()

    def say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)

    def begin(self, deadline_ms: float | None, skip: bool = False) -> Call:
        """The deadline runs from here, so that decoding and waiting for a turn count."""
        allowed = self._deadline_ms if deadline_ms is None else limit("deadline_ms", deadline_ms, 0)
        return Call(self._clock(), allowed, skip and allowed < math.inf)

    def answer(
        self,
        call: Call,
        regions: Regions,
        places: Sequence[int],
        count: int,
        tracks: Tracks | None = None,
        ids: Sequence[Hashable] = (),
    ) -> list[Any]:
        """`count` answers, of which those at `places` are for the regions and the rest are None."""
        return self.turns.run(self._answer_in_turn, call, regions, places, count, tracks, ids)

    def _answer_in_turn(
        self,
        call: Call,
        regions: Regions,
        places: Sequence[int],
        count: int,
        tracks: Tracks | None,
        ids: Sequence[Hashable],
    ) -> list[Any]:
        answers, elapsed = self._predictions(call, regions, tracks, ids)
        if len(answers) < count:
            found = dict(zip(places, answers, strict=True))
            answers = [found.get(at) for at in range(count)]
        self.recorder.add(answers, elapsed, elapsed > call.allowed_ms, regions.boxes is not None)
        return answers

    def answer_pools(self, call: Call, pools: Iterable[Regions]) -> list[Any]:
        """One call for many frames, which are decoded between turns."""
        answers, elapsed = [], 0.0
        for pool in pools:
            more, elapsed = self.turns.run(self._predictions, call, pool, None, ())
            answers += more
        self.turns.peek(self.recorder.add, answers, elapsed, elapsed > call.allowed_ms, False)
        return answers

    def _predictions(
        self, call: Call, regions: Regions, tracks: Tracks | None, ids: Sequence[Hashable]
    ) -> tuple[list[Any], float]:
        """One for each region, or None, and the milliseconds since the call began."""
        self._admission.begin(call.start + call.allowed_ms / 1000)
        if tracks is not None:
            parts = self._follow(call, regions, tracks, ids)
        elif call.may_skip:
            parts = self._as_many_as_fit(call, regions)
        else:
            parts = [self._decide(regions)] if regions.size else []
        elapsed, answers = (self._admission.settle() - call.start) * 1000, []
        for part in parts:
            self._turn_down(part)
            answers += predictions(part, self.labels, elapsed, elapsed > call.allowed_ms)
        return answers + [None] * (regions.size - len(answers)), elapsed

    def _turn_down(self, part: Decisions) -> None:
        """The answers that drift puts in doubt, and those of a class that is not confirmed."""
        if self.drift and self.drift.drifted:
            doubted = self._promises | (part.index >= self._first_added)
            part.reason = np.maximum(part.reason, DRIFT * doubted)
        elif self._unconfirmed is not None:
            doubted = self._unconfirmed[part.index]
            part.reason = np.maximum(part.reason, UNSURE * doubted)
            if doubted.any():
                self.say_once(
                    f"Answers of {self.labels[part.index[doubted][0]]!r} are not accepted: no "
                    "lesson has shown that the other classes keep their answers under its camera, "
                    f"so it may be taking their frames. {HOW_TO_CONFIRM}"
                )

    def _decide(self, regions: Regions, rows: np.ndarray | None = None) -> Decisions:
        regions = regions if rows is None else regions.select(rows.tolist())
        steps = decide(self.policy, row_numbers(regions.size), self._checks)
        with Runner(self.models, regions, self._views) as runner:
            if not self.drift:
                return drive(steps, runner.run, self._admission)
            firsts: list[tuple[np.ndarray, Outputs]] = []
            answers = drive(steps, partial(self._keeping_firsts, runner, firsts), self._admission)
        self._watch(self.drift, regions, *firsts[0])
        return answers

    def _keeping_firsts(
        self,
        runner: Runner,
        firsts: list[tuple[np.ndarray, Outputs]],
        looks: Sequence[Look],
        rows: np.ndarray,
        want: Inspect,
    ) -> Outputs:
        """`runner.run`, which also puts the first look's outputs among `firsts`."""
        if looks[0] != self._first_look:
            return runner.run(looks, rows, want)
        want = needed_outputs(self.models.has_features(looks[0].model))
        firsts.append((rows, runner.run(looks, rows, want)))
        return firsts[-1][1]

    def _watch(
        self, drift: DriftMonitor, regions: Regions, rows: np.ndarray, first: Outputs
    ) -> None:
        before = drift.drifted
        drift.add(
            first,
            lambda some: self.samples(regions.select(rows[some].tolist())),
            self._admission.if_time_allows,
        )
        if drift.drifted and not before:
            log.warning(
                "Drift: these frames do not look like the images that %s was calibrated on, so %s. "
                "Label a few of them, and run `edgetta teach`.",
                self.models.bundle.path,
                "no answer is accepted" if self._promises else "its answers may be wrong",
            )
        elif before and not drift.drifted:
            log.warning("The drift has ended: frames look like the calibration images again.")

    def samples(self, regions: Regions) -> np.ndarray:
        """Some of each region's pixels, in RGB."""
        found, frames = self.models.main.sample(regions), regions.frames
        if len(frames) == 1:
            return as_rgb(found, frames[0])
        return np.concatenate([as_rgb(found[[at]], frame) for at, frame in enumerate(frames)])

    def label_of(self, regions: Regions) -> int:
        """What the policy makes of one region, with no limits, and counted nowhere."""
        with Runner(self.models, regions, self._views) as runner:
            return int(drive(decide(self.policy, np.arange(1)), runner.run).index[0])

    def _as_many_as_fit(self, call: Call, regions: Regions) -> list[Decisions]:
        """First passes come before any extra look.

        The estimate leaves a margin, so when the regions that surely fit are done, it is asked
        again for the time that is left.
        """
        parts, done, admission = [], 0, self._admission
        spare = _SPARE_SHARE * call.allowed_ms / 1000
        while count := admission.first_passes_that_fit(regions.size - done, spare * bool(done)):
            admission.first_passes_only |= count < regions.size
            parts.append(self._decide(regions, np.arange(done, done + count)))
            done += count
        return parts

    def _follow(
        self, call: Call, regions: Regions, tracks: Tracks, ids: Sequence[Hashable]
    ) -> list[Decisions]:
        """One frame of a stream. Comparing regions takes time too, so `skip` may stop that."""
        tracks.next_frame()
        parts, admission = list[Decisions](), self._admission
        step = _TRACKS_AT_ONCE if call.may_skip else max(1, len(ids))
        began = comparing = 0.0

        def room(needed: int, wanted: int) -> int:
            nonlocal comparing
            if not call.has_deadline:
                return wanted
            comparing = self._clock() - began
            fitting = admission.room_for_tracks(needed, needed if len(ids) > step else wanted)
            admission.first_passes_only |= fitting < needed or len(ids) > step
            return fitting if call.may_skip else max(needed, fitting)

        for first in range(0, len(ids), step):
            if first and admission.seconds_left < 2 * comparing:
                return [*parts, tracks.pass_over(ids[first:])]
            began, last = self._clock(), min(first + step, len(ids))
            some = regions if len(ids) <= step else regions.select(range(first, last))
            samples = self.samples(some)
            parts.append(tracks.follow(ids[first:last], samples, partial(self._decide, some), room))
        return parts
