"""The classifier that an application embeds."""

import math
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from edgetta.bundle.manifest import Precision
from edgetta.bundle.read import StoredBundle, read_steadily, require_features
from edgetta.errors import EdgettaError
from edgetta.imaging.frames import check_size
from edgetta.imaging.quality import Inspect
from edgetta.policy.looks import Look
from edgetta.policy.presets import FIRST
from edgetta.policy.schema import MAIN
from edgetta.runtime.answering import Answerer, CallSettings
from edgetta.runtime.hardest import MOST_HARDEST, Seen, hardest
from edgetta.runtime.inputs import is_file, iterate
from edgetta.runtime.limits.costs import Clock
from edgetta.runtime.models import LoadedModels
from edgetta.runtime.prediction import Prediction
from edgetta.runtime.runner import Runner
from edgetta.runtime.stats import Recorder, Stats
from edgetta.runtime.stream import Stream
from edgetta.runtime.turns import Turns
from edgetta.text import some


def load(
    path: str | os.PathLike[str],
    backend: str = "auto",
    *,
    policy: str | None = None,
    deadline_ms: float | None = None,
    max_passes: float | None = None,
    max_mean_passes: float | None = None,
    precision: Precision | None = None,
    threads: int | None = None,
) -> "Classifier":
    """Open a bundle, warm it up, and return a `Classifier`.

    `backend` is "cpu", "cuda", "tensorrt", or "auto" for the fastest that the bundle allows.
    `policy` names a calibrated policy, or "single", "tta-4", "tta-10", "ten-crop" or "ten-shift".
    `deadline_ms` caps each call's time, and `max_passes` each frame's passes. `max_mean_passes`
    holds the running mean of passes when the input drifts. `precision` is "fp32", "fp16" or "int8".
    `threads` is for the CPU; by default, every core that the process may use.
    """

    def start(bundle: StoredBundle) -> Classifier:
        engine = LoadedModels(bundle, backend, precision, threads)
        with _closed_on_error(engine):
            return Classifier(engine, policy, deadline_ms, max_passes, max_mean_passes)

    return read_steadily(path, start)


@contextmanager
def _closed_on_error(models: LoadedModels) -> Iterator[None]:
    try:
        yield
    except BaseException:
        models.close()
        raise


class Classifier:
    """Made by `edgetta.load`. Threads may share one: their calls take turns."""

    def __init__(
        self,
        engine: LoadedModels,
        policy: str | None = None,
        deadline_ms: float | None = None,
        max_passes: float | None = None,
        max_mean_passes: float | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self._settings = CallSettings(policy, deadline_ms, max_passes, max_mean_passes, clock)
        self._path, self._reloading = engine.bundle.path.absolute(), threading.RLock()
        self._turns, self._recorder = Turns(engine.close), Recorder()
        # `reload` replaces it, so each call reads it once.
        self._answerer = Answerer(engine, self._settings, self._turns, self._recorder)

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names, in the order of `Prediction.probs`."""
        return self._answerer.labels

    @property
    def backend(self) -> str:
        """The one in use: cpu, cuda or tensorrt."""
        return self._answerer.models.main.name

    def predict(
        self,
        frame: Any,
        color: str = "rgb",
        *,
        roi: Sequence[float] | None = None,
        deadline_ms: float | None = None,
        box_format: str = "xywh",
        pad: float = 0.0,
        fit: str | None = None,
    ) -> Prediction:
        """Classify a frame, or the box `roi` of it.

        A frame is a uint8 array or tensor on the host or the GPU, a PIL image or a path. `color`
        is an array's format: rgb, bgr, rgba, bgra, gray, nv12, nv21 or yuyv. A bundle with a pixel
        range also takes uint16 arrays on the host. `roi` is OpenCV's (x, y, width, height), unless
        `box_format` says otherwise. The last three keywords are as for `predict_batch`.
        """
        answerer = self._answerer
        call = answerer.begin(deadline_ms)
        regions = answerer.inputs.one(frame, color, roi, box_format, pad, fit)
        return answerer.answer(call, regions, (0,), 1)[0]

    def predict_batch(
        self,
        frames: Any,
        color: str = "rgb",
        *,
        rois: Any = None,
        deadline_ms: float | None = None,
        box_format: str | None = None,
        pad: float = 0.0,
        fit: str | None = None,
        skip: bool = False,
    ) -> list[Any]:
        """Classify many frames, or the boxes `rois` of one frame, under one deadline.

        `rois` is a detector's result that has `.xyxy`, or bare numbers in pixels. Those need a
        `box_format`: "xyxy", "xywh" from the top left corner, or "cxcywh" from the centre. `pad`
        widens each side of a box by that share of it. `fit` says how a box is fitted to the model's
        input: "center" crops it, "squash" stretches it and "border" pads it. By default it is
        stretched or padded, unless the policy was calibrated with a `fit`.

        It returns a `Prediction` for each, in order. With `skip`, boxes are served in your order,
        and one that is empty, or whose first pass no longer fits the deadline, gives None.
        """
        answerer = self._answerer
        call = answerer.begin(deadline_ms, skip)
        if rois is not None:
            boxes = answerer.inputs.boxes(frames, color, rois, box_format, pad, fit, skip)
            return answerer.answer(call, *boxes)
        shape: Sequence[int] = getattr(frames, "shape", ())
        if is_file(frames) or len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4):
            raise EdgettaError(
                "predict_batch got one frame.", "Pass a list, add rois, or use predict."
            )
        # A deadline is shared out by stress, which needs every frame's first view first.
        pools = answerer.inputs.pools(iterate(frames, "frames"), color, fit, call.has_deadline)
        with closing(pools):
            return answerer.answer_pools(call, pools)

    def hardest(
        self, frames: Any, count: int, color: str = "rgb", *, every_class: bool = False
    ) -> list[tuple[int, Prediction]]:
        """The `count` frames most worth labelling: each one's place in `frames`, and its answer.

        They are those that the model doubts most, and they differ from each other. `frames` may be
        any iterable, such as a generator over a long clip. With `every_class`, the predicted
        classes take turns, which makes a better lesson for `teach`.
        """
        if not (isinstance(count, int | np.integer) and 0 < count <= MOST_HARDEST):
            raise EdgettaError(
                f"count is {count!r}.", f"Give a whole number from 1 to {MOST_HARDEST}."
            )

        if is_file(frames):
            raise EdgettaError("hardest got one path.", "Pass a list of frames or of image files.")
        answerer = self._answerer

        def seen() -> Iterator[tuple[Prediction, np.ndarray]]:
            pools = answerer.inputs.pools(iterate(frames, "frames"), color, None, False)
            with closing(pools):
                for pool in pools:
                    call = answerer.begin(math.inf)
                    answers = answerer.answer(call, pool, range(pool.size), pool.size)
                    yield from zip(answers, self._turns.run(answerer.samples, pool), strict=True)

        found = hardest((Seen(at, *each) for at, each in enumerate(seen())), count, every_class)
        return [(each.place, each.prediction) for each in found]

    def features(
        self, frame: Any, color: str = "rgb", *, roi: Sequence[float] | None = None
    ) -> np.ndarray:
        """The float32 vector under the main model's last layer, from one plain pass."""
        answerer = self._answerer
        models, regions = answerer.models, answerer.inputs.one(frame, color, roi, "xywh", 0, None)
        require_features(models.bundle, models.bundle.manifest.main, "features()")

        def run() -> np.ndarray:
            with Runner(models, regions, {MAIN: (FIRST,)}) as runner:
                found = runner.run([Look(MAIN, FIRST)], np.arange(1), Inspect.FEATURES)
                return found.features[0, 0].copy()

        return self._turns.run(run)

    def explain(
        self,
        frame: Any,
        color: str = "rgb",
        *,
        label: str | None = None,
        roi: Sequence[float] | None = None,
    ) -> np.ndarray:
        """A heat map of what speaks for `label`, which by default is the one that `predict` gives.

        It is float32 from 0 to 1, with the height and width of the frame, or of its box `roi`.
        """
        from edgetta.runtime.explaining import explain

        answerer = self._answerer
        if label is not None and label not in answerer.labels:
            raise EdgettaError(
                f"There is no label {label!r}.", f"Use one of {some(answerer.labels, 30)}."
            )
        regions = answerer.inputs.one(frame, color, roi, "xywh", 0, None)

        def run() -> np.ndarray:
            index = answerer.label_of(regions) if label is None else answerer.labels.index(label)
            return explain(answerer.models, answerer.policy, regions, index)

        return self._turns.run(run)

    def stream(self, max_reuse: int | None = None) -> Stream:
        """A new `Stream`, which remembers the whole frame or each tracked box.

        A sure object that has hardly changed keeps its answer for up to `max_reuse` frames: 4 by
        default. With 0, which is the default for a policy with costs, nothing of earlier frames is
        used, and each is answered as `predict` would.
        """
        return self._turns.run(Stream, lambda: self._answerer, max_reuse)

    def frame_buffer(self, shape: Sequence[int]) -> np.ndarray:
        """A uint8 array to capture into: pinned on a GPU, so that it is read fastest."""
        sides = tuple(iterate(shape, "shape"))
        whole = all(isinstance(side, (int, np.integer)) and side > 0 for side in sides)
        if not whole or len(sides) < 2 or sides[2:] not in [(), (1,), (2,), (3,), (4,)]:
            raise EdgettaError(f"shape must be (height, width[, 1 to 4 channels]), not {shape!r}.")
        check_size(sides[1], sides[0], "The buffer")
        return self._turns.run(lambda: self._answerer.models.main.frame_buffer(sides))

    def stats(self) -> Stats:
        """What the classifier has done since it was loaded. It still answers after `close`."""
        answerer = self._answerer
        version = answerer.models.bundle.manifest.version
        return self._turns.peek(self._recorder.snapshot, answerer.fitted, answerer.drift, version)

    def reload(self) -> None:
        """Take up the bundle as it now is on disk, as after `teach` or `undo`.

        Other threads keep getting answers meanwhile, each wholly from one version, so for a moment
        both are in memory. If it fails, the error is raised and the old version stays. Streams
        and the drift score start afresh, and the counts in `stats` go on.
        """

        def start(bundle: StoredBundle) -> None:
            models = old.models.reopened(bundle)
            with _closed_on_error(models):
                new = Answerer(models, self._settings, self._turns, self._recorder)
                self._turns.hand_over(models.close, partial(self._take_up, new))

        self._turns.peek(bool)  # which refuses a forked child, whose lock may be held for good
        with self._reloading:
            old = self._answerer
            read_steadily(self._path, start)

    def _take_up(self, new: Answerer) -> None:
        old, self._answerer = self._answerer, new
        self._recorder.forget_stress()
        # A call that began before now may still be waiting to run on the old one.
        weakref.finalize(old, old.models.close).atexit = False

    def close(self) -> None:
        """Free the model, once any running call has ended. In a forked child it does nothing."""
        self._turns.close()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
