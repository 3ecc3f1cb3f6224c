"""A classifier with a memory, for frames that follow one another."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from edgetta.errors import EdgettaError
from edgetta.imaging.boxes import MAX_BOXES, Regions
from edgetta.imaging.views import check_fit
from edgetta.policy.tracking import Tracker
from edgetta.runtime.answering import Answerer
from edgetta.runtime.costs import Clock
from edgetta.runtime.inputs import BoxReader, iterate, to_frame
from edgetta.runtime.prediction import Prediction, from_tracker
from edgetta.runtime.stats import Recorder
from edgetta.runtime.turns import Turns
from edgetta.text import get_logger

log = get_logger(__name__)

_WHOLE_FRAME = object()  # an id that no caller can have
_MOST_REUSE = 10_000


class Shared(NamedTuple):
    """What a classifier shares with its streams."""

    answerer: Answerer
    turns: Turns
    recorder: Recorder
    clock: Clock
    allowed_ms: Callable[[float | None], float]


class Stream:
    """Made by `Classifier.stream`. Use one for each camera, and call it once for each frame."""

    def __init__(self, shared: Shared, max_reuse: int) -> None:
        if not (isinstance(max_reuse, int | np.integer) and 0 <= max_reuse <= _MOST_REUSE):
            raise EdgettaError(
                f"max_reuse is {max_reuse!r}.",
                f"Give a whole number of frames from 0 to {_MOST_REUSE:,}.",
            )
        self._shared: Shared = shared
        self._policy, self._boxes = shared.answerer.policy, BoxReader()
        self._cuda_stream = shared.answerer.models.main.stream
        self._tracker = Tracker(
            self._policy, shared.answerer.checks, max_reuse, shared.answerer.most_stream_passes
        )
        if self._policy.accept_above is not None and not self._tracker.certified:
            log.warning(
                "This stream uses the policy's confidence threshold, but its target accuracy is "
                "not guaranteed. For that, calibrate with --stream and --target-accuracy, and "
                "leave max_reuse as it is."
            )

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
        """As `Classifier.predict`, with what earlier frames showed."""
        start, whole = self._shared.clock(), to_frame(frame, color, self._cuda_stream)
        boxes = self._boxes.read_one(whole, roi, box_format, pad)
        regions = Regions([whole], boxes, check_fit(fit) or self._policy.fit)
        work = regions, [_WHOLE_FRAME], [0], start, self._shared.allowed_ms(deadline_ms), False
        return self._shared.turns.run(self._call, *work)[0]

    def predict_batch(
        self,
        frame: Any,
        color: str = "rgb",
        *,
        rois: Iterable[Sequence[float]],
        ids: Iterable[Hashable] | None,
        deadline_ms: float | None = None,
        box_format: str = "xywh",
        pad: float = 0.0,
        fit: str | None = None,
        skip: bool = False,
    ) -> list[Any]:
        """As `Classifier.predict_batch` for a frame's boxes, with what each track showed before.

        `ids` has a hashable value for each box, or None for one that is not tracked. Under a
        deadline, known tracks that do not fit keep their last answer.
        """
        start, whole = self._shared.clock(), to_frame(frame, color, self._cuda_stream)
        boxes, covering, count = self._boxes.read(whole, rois, box_format, pad, skip)
        regions = Regions([whole], boxes, check_fit(fit) or self._policy.fit)
        allowed = self._shared.allowed_ms(deadline_ms)
        work = regions, _read_ids(ids, count), covering, start, allowed, skip
        return self._shared.turns.run(self._call, *work)

    def reset(self) -> None:
        """Forget every track, as after a pause or a change of camera."""
        self._shared.turns.run(self._tracker.reset)

    def _call(
        self,
        regions: Regions,
        ids: list[Hashable],
        places: list[int],
        start: float,
        allowed_ms: float,
        skip: bool,
    ) -> list[Any]:
        answerer, due = self._shared.answerer, start + allowed_ms / 1000
        found = answerer.follow(self._tracker, regions, [ids[at] for at in places], due, skip)
        elapsed = (self._shared.clock() - start) * 1000
        late, boxes = elapsed > allowed_ms, regions.boxes is not None
        answers: list[Any] = [None] * len(ids)
        for at, answer in zip(places, found, strict=True):
            answers[at] = answer and from_tracker(answer, answerer.labels, elapsed, late)
        self._shared.recorder.add(answers, elapsed, late, boxes, streamed=True)
        return answers


def _read_ids(ids: Any, count: int) -> list[Hashable]:
    if ids is None:  # as a tracker gives before it has any track
        return [None] * count
    given = islice(iterate(_plain(ids), "ids"), MAX_BOXES + 1)
    values = [_plain(id) for id in given]
    if len(values) != count:
        raise EdgettaError(
            f"There are {len(values)} ids for {count} boxes.",
            "Give one for each, with None for a box that is not tracked.",
        )
    try:
        uses = Counter(id for id in values if id is not None)
    except TypeError as error:
        raise EdgettaError(f"An id is of {error}.", "Use numbers, strings or tuples.") from None
    if twice := [id for id, times in uses.items() if times > 1]:
        raise EdgettaError(
            f"The id {twice[0]!r} is on several boxes of one frame.",
            "Give each object its own, and None to a box that is not tracked.",
        )
    return values


def _plain(value: Any) -> Any:
    """A tensor hashes by identity, so its values are taken out."""
    return value.tolist() if hasattr(value, "tolist") else value
