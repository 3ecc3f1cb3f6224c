"""A classifier with a memory, for frames that follow one another."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from edgetta.errors import EdgettaError
from edgetta.imaging.boxes import MAX_BOXES, detections_in
from edgetta.policy.memory import USUAL_MAX_REUSE, why_no_memory
from edgetta.runtime.answering import Answerer
from edgetta.runtime.inputs import iterate
from edgetta.runtime.prediction import Prediction
from edgetta.runtime.tracks import Tracks

_WHOLE_FRAME = object()  # an id that no caller can have
_MOST_REUSE = 10_000
# What trackers give a box with no track: most of them, DeepStream, and ROS, whose ids are text.
_UNTRACKED = -1, 2**64 - 1, "", "-1"


class Stream:
    """Made by `Classifier.stream`. Use one for each camera, and call it once for each frame."""

    def __init__(self, current: Callable[[], Answerer], max_reuse: int | None) -> None:
        frames = USUAL_MAX_REUSE if max_reuse is None else max_reuse
        if not (isinstance(frames, int | np.integer) and 0 <= frames <= _MOST_REUSE):
            raise EdgettaError(
                f"max_reuse is {max_reuse!r}.",
                f"Give a whole number of frames from 0 to {_MOST_REUSE:,}.",
            )
        self._current, self._max_reuse = current, max_reuse
        # By version of the bundle, so that a reload starts afresh.
        self._tracks: WeakKeyDictionary[Answerer, Tracks | None] = WeakKeyDictionary()
        self._tracks_of(current())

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
        answerer = self._current()
        call = answerer.begin(deadline_ms)
        regions = answerer.inputs.one(frame, color, roi, box_format, pad, fit)
        return answerer.answer(call, regions, (0,), 1, self._tracks_of(answerer), [_WHOLE_FRAME])[0]

    def predict_batch(
        self,
        frame: Any,
        color: str = "rgb",
        *,
        rois: Any,
        ids: Iterable[Hashable] | None = None,
        deadline_ms: float | None = None,
        box_format: str | None = None,
        pad: float = 0.0,
        fit: str | None = None,
        skip: bool = False,
    ) -> list[Any]:
        """As `Classifier.predict_batch` for a frame's boxes, with what each track showed before.

        `ids` has a hashable value for each box, and None or -1 for one that is not tracked. By
        default they are the `.id` or `.tracker_id` of a detector's result. With `skip`, a track
        whose pass does not fit the deadline keeps its last label, which is then not accepted.
        """
        answerer = self._current()
        call = answerer.begin(deadline_ms, skip)
        regions, places, count = answerer.inputs.boxes(
            frame, color, rois, box_format, pad, fit, skip
        )
        if ids is None:
            detections = detections_in(rois)
            ids = getattr(detections, "tracker_id", getattr(detections, "id", None))
        ids = _read_ids(ids, count)
        covering = [ids[at] for at in places]
        return answerer.answer(call, regions, places, count, self._tracks_of(answerer), covering)

    def reset(self) -> None:
        """Forget every track, as after a pause or a change of camera."""
        self._current().turns.run(self._tracks.clear)

    def _tracks_of(self, answerer: Answerer) -> Tracks | None:
        if answerer not in self._tracks:
            frames = USUAL_MAX_REUSE if self._max_reuse is None else self._max_reuse
            if frames and (why_not := why_no_memory(answerer.policy, self._max_reuse)):
                answerer.say_once(why_not)
                frames = 0
            tracks = Tracks(answerer.policy, len(answerer.labels), frames) if frames else None
            self._tracks[answerer] = tracks
        return self._tracks.get(answerer)


def _read_ids(ids: Any, count: int) -> list[Hashable]:
    if ids is None:  # as a tracker gives before it has any track
        return [None] * count
    given = islice(iterate(_plain(ids), "ids"), MAX_BOXES + 1)
    values = [None if id in _UNTRACKED else id for id in map(_plain, given)]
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
