"""`bench --stream`: a stream against simpler ways of treating the same tracks."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from edgetta.bench.entries import Entry
from edgetta.bench.result import system_line
from edgetta.bench.run import describe_system, open_images, warn_of_broken_promise
from edgetta.bundle.manifest import DEFAULT_POLICY
from edgetta.data.sets import LabelledSet
from edgetta.errors import EdgettaError
from edgetta.options.bench import BenchOptions
from edgetta.policy.answers import Decisions
from edgetta.policy.memory import why_no_memory
from edgetta.policy.presets import FIRST, plain_mean
from edgetta.replay.bank import Bank
from edgetta.replay.metrics import Scores, score
from edgetta.replay.table import score_cells
from edgetta.replay.tracks import Steadiness, TrackReplay, steadiness
from edgetta.results import Block, Result, side_by_side
from edgetta.runtime.classifier import Classifier
from edgetta.runtime.models import LoadedModels

_TIMED_FRAMES = 300
_AVERAGE_KEEPS = 0.8
_MODES = True, False  # with a track id for each object; and with none, the tracks end to end
_Call = Callable[[int, np.ndarray], Any]  # takes a frame's place among the tracks, and the frame


class Column(NamedTuple):
    name: str
    scores: Scores
    steadiness: Steadiness
    milliseconds: float  # a frame, on average

    @property
    def summary(self) -> str:
        return (
            f"{self.scores.top1:.1%} right for {self.scores.passes:.2f} passes a frame, with "
            f"{self.steadiness.flips} label flips"
        )

    def cells(self) -> dict[str, str]:
        flips, follow, first = self.steadiness
        return score_cells(self.scores) | {
            "label flips": str(flips),
            "frames to follow a change": "-" if follow is None else f"{follow:.2f}",
            "right on the first frame %": f"{100 * first:.1f}",
            "ms mean": f"{self.milliseconds:.2f}",
        }

    def fields(self) -> dict[str, Any]:
        figures = asdict(self.scores) | self.steadiness._asdict()
        return {"name": self.name, **figures, "ms": {"mean": self.milliseconds}}


@dataclass(frozen=True, repr=False)
class StreamBench(Result):
    with_ids: list[Column]
    without_ids: list[Column]
    system: dict[str, str]
    notes: list[str]

    def blocks(self) -> list[Block]:
        one_pass, *_, stream = self.with_ids
        return [
            f"A stream is {stream.summary}. One pass is {one_pass.summary}.",
            side_by_side({each.name: each.cells() for each in self.with_ids}),
            f"With no track ids, a stream is {self.without_ids[-1].summary}.",
            "'average' is a moving average of one pass. 'interval' runs one at a fixed interval.",
            system_line(self.system),
            *self.notes,
        ]

    def fields(self) -> dict[str, Any]:
        return {
            "with_ids": [column.fields() for column in self.with_ids],
            "without_ids": [column.fields() for column in self.without_ids],
            "system": self.system,
            "notes": self.notes,
        }


def bench_stream(models: LoadedModels, options: BenchOptions) -> StreamBench:
    if options.data is None or len(options.policy) > 1:
        raise EdgettaError(
            "--stream scores one policy on labelled tracks.",
            "Give --data, and --policy once at most.",
        )
    name, notes = next(iter(options.policy), DEFAULT_POLICY), list[str]()
    entry = Entry(name, models, name, models.bundle.manifest.labels)
    images = open_images([entry], options, notes)
    fit = entry.fit_for(images, options.fit)
    with closing(Bank(models, images, fit)) as bank:
        replay = TrackReplay(bank)
        rows = np.concatenate(replay.tracks)
        single = bank.replay(plain_mean([FIRST]), rows)
        each = bank.replay(entry.policy, rows, entry.checks)
        why_not = why_no_memory(entry.policy, None)
        notes += [why_not] if why_not else []
        streamed = {
            ids: each if why_not else replay.run(entry.policy, replay.tracks, each, ids)
            for ids in _MODES
        }
    truth, samples = images.labels[rows], images.samples[rows]
    lengths = [len(track) for track in replay.tracks]
    timed = _timed_places(lengths)
    ages = {  # frames since the last fresh start
        ids: np.concatenate([np.arange(n) for n in (lengths if ids else [len(rows)])])
        for ids in _MODES
    }
    one, own = Classifier(models, "single"), Classifier(models, name)

    def as_stream(with_ids: bool) -> _Call:
        stream = own.stream()

        def follow(at: int, frame: np.ndarray) -> None:
            if not ages[with_ids][at]:
                stream.reset()
            stream.predict(frame, fit=fit)

        return follow

    calls: list[_Call] = [
        lambda _, frame: one.predict(frame, fit=fit),
        lambda _, frame: own.predict(frame, fit=fit),
        *map(as_stream, _MODES),
    ]
    single_ms, each_ms, *stream_ms = _milliseconds(calls, images, rows, timed)

    def column(title: str, made: Decisions, times: np.ndarray, judged: bool = False) -> Column:
        scores = score(made, truth, single.index, samples, judged, entry.costs)
        if judged:
            warn_of_broken_promise(entry, scores, made, truth)
        moves = steadiness(made.index, images.labels, replay.tracks)
        return Column(title, scores, moves, float(times.mean()))

    def against_rivals(with_ids: bool, times: np.ndarray) -> list[Column]:
        spaced = _at_fixed_interval(single, ages[with_ids], streamed[with_ids].passes.mean())
        return [
            column("average", _moving_average(single, ages[with_ids]), single_ms),
            column("interval", spaced, single_ms * spaced.passes[timed]),
            column("stream", streamed[with_ids], times, entry.judges),
        ]

    plain = [
        column("one pass", single, single_ms),
        column("each frame", each, each_ms, entry.judges),
    ]
    notes.append(
        f"Scored on {len(lengths)} tracks of {len(rows)} frames in all, and timed on {len(timed)} "
        f"frames. 'Each frame' and the stream use policy {name!r}."
    )
    with_ids, without_ids = (plain + rivals for rivals in map(against_rivals, _MODES, stream_ms))
    return StreamBench(with_ids, without_ids, describe_system(models), notes)


def _timed_places(lengths: Sequence[int]) -> np.ndarray:
    """The starts of some tracks, drawn at random."""
    tracks = np.split(np.arange(sum(lengths)), np.cumsum(lengths[:-1], dtype=int))
    order = np.random.default_rng(0).permutation(len(tracks))
    return np.concatenate([tracks[at] for at in order])[:_TIMED_FRAMES]


def _milliseconds(
    calls: Sequence[_Call], images: LabelledSet, rows: np.ndarray, timed: np.ndarray
) -> np.ndarray:
    """(calls, frames). The calls take turns, so that a slow spell falls on all alike."""
    seconds = np.empty((len(calls), len(timed)))
    for place, at in enumerate(timed.tolist()):
        frame = images.image(rows[at])
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call(at, frame)
            seconds[index, place] = time.perf_counter() - start
    return 1000 * seconds


def _moving_average(single: Decisions, ages: np.ndarray) -> Decisions:
    """`ages` counts the frames since the last fresh start."""
    probs = single.probs.copy()
    for at in np.flatnonzero(ages):
        probs[at] = _AVERAGE_KEEPS * probs[at - 1] + (1 - _AVERAGE_KEEPS) * probs[at]
    return replace(single, probs=probs, index=probs.argmax(1))


def _at_fixed_interval(single: Decisions, ages: np.ndarray, passes: float) -> Decisions:
    """The last answer is kept between runs, which come as often as `passes` allows."""
    schedules = (np.floor(ages * r) > np.floor((ages - 1) * r) for r in np.linspace(0.001, 1, 1000))
    runs = min(schedules, key=lambda each: abs(each.mean() - passes))
    latest = np.maximum.accumulate(np.where(runs, np.arange(len(runs)), 0))
    return replace(single.take(latest), passes=runs.astype(float))
