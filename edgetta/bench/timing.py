"""Timing live classifiers, and their stages alone."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from edgetta.bench.boxes import Scene
from edgetta.bench.result import StageTiming
from edgetta.imaging.views import CropMode
from edgetta.policy.answers import REASONS, STOPS, Decisions
from edgetta.policy.schema import Policy
from edgetta.progress import progress
from edgetta.runtime.classifier import Classifier
from edgetta.runtime.models import LoadedModels
from edgetta.runtime.prediction import Prediction
from edgetta.runtime.timing import time_stage

_SECONDS, _LEAST_FRAMES = 15, 20  # when a sample of the frames has been timed enough
_STAGE_RUNS = 7


@dataclass
class LiveRun:
    milliseconds: list[float] = field(default_factory=list)  # of each call
    predictions: list[Prediction] = field(default_factory=list)  # of whole frames
    boxes_answered: list[int] = field(default_factory=list)


def run_live(
    classifiers: Mapping[str, Classifier],
    scenes: Sequence[Callable[[], Scene]],
    whole: bool,
    fits: Mapping[str, CropMode | None],
) -> dict[str, LiveRun]:
    """Give each scene to every classifier in turn, so that a slow spell falls on all alike."""
    runs = {name: LiveRun() for name in classifiers}
    end = time.perf_counter() + _SECONDS
    with progress("Timing", len(scenes)) as advance:
        for done, read in enumerate(scenes):
            pixels, rois = read()
            least = _LEAST_FRAMES if rois is None else max(1, _LEAST_FRAMES // len(rois))
            if not whole and done >= least and time.perf_counter() > end:
                break
            for name, classifier in classifiers.items():
                run, fit, start = runs[name], fits[name], time.perf_counter()
                if rois is None:
                    run.predictions.append(classifier.predict(pixels, fit=fit))
                else:
                    answers = classifier.predict_batch(
                        pixels, rois=rois, box_format="xywh", fit=fit, skip=True
                    )
                    run.boxes_answered.append(len(answers) - answers.count(None))
                run.milliseconds.append(1000 * (time.perf_counter() - start))
            advance(1)
    return runs


def time_stages(
    engine: LoadedModels, name: str, policy: Policy, frame: np.ndarray
) -> list[StageTiming]:
    timings = []
    for index, stage in enumerate(policy.stages):
        seconds = time_stage(engine, stage.looks, frame, 1 + _STAGE_RUNS).runs[1:]
        timings.append(StageTiming(name, index, len(stage.views), 1000 * seconds))
    return timings


def as_decisions(predictions: Sequence[Prediction]) -> Decisions:
    return Decisions(
        probs=np.array([p.probs for p in predictions]),
        index=np.array([p.index for p in predictions]),
        stress=np.array([p.stress for p in predictions]),
        passes=np.array([p.passes for p in predictions]),
        stage=np.array([p.stage for p in predictions]),
        stop=np.array([STOPS.index(p.stop) for p in predictions]),
        reason=np.array([REASONS.index(p.reason) for p in predictions]),
        novelty=np.array([p.novelty for p in predictions], float),  # None becomes NaN
        age=np.array([p.age for p in predictions]),
    )
