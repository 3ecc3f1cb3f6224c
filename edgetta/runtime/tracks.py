"""A stream's objects, from frame to frame. Live streams and replay both use this."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from edgetta.imaging.change import measure_change
from edgetta.policy.answers import DEADLINE, UNSURE, Decisions
from edgetta.policy.memory import USUAL_MAX_REUSE, recall, remember, track_type
from edgetta.policy.schedule import most_urgent_first
from edgetta.policy.schema import Policy, Streaming

_FORGOTTEN_AFTER = 60  # frames without the track
_MOST_TRACKS = 8192  # twice the boxes of one call


class Tracks:
    """Records are replaced whole, once their answers exist, so a failed call spoils none.

    An id of None is a region that is not tracked. An answer's age is -1 if there is no answer.
    """

    def __init__(self, policy: Policy, classes: int, max_reuse: int = USUAL_MAX_REUSE) -> None:
        self._policy, self._classes, self._max_reuse = policy, classes, max_reuse
        self._settings, self._type = policy.stream or Streaming(), track_type(classes)
        self._unseen = 0, bytes(self._type.itemsize)
        # (the frame that it was last in, its record), from the longest unseen
        self._known: OrderedDict[Hashable, tuple[int, bytes]] = OrderedDict()
        self._frame = 0

    def __len__(self) -> int:
        return len(self._known)

    def next_frame(self) -> None:
        self._frame += 1
        known, oldest = self._known, self._frame - _FORGOTTEN_AFTER
        while known and (len(known) > _MOST_TRACKS or next(iter(known.values()))[0] < oldest):
            known.popitem(last=False)

    def follow(
        self,
        ids: Sequence[Hashable],
        samples: np.ndarray,
        answer: Callable[[np.ndarray], Decisions],
        room: Callable[[int, int], float] = lambda needed, wanted: math.inf,
    ) -> Decisions:
        """`answer` runs the policy on some of the regions, and `room` says on how many it may."""
        tracks, settings, frame = self._read(ids), self._settings, self._frame
        change = measure_change(tracks["samples"], samples)
        tracks[change.amount > settings.cut_above] = 0
        changed = change.is_over(settings.reuse_below)
        wanted, needed = most_urgent_first(tracks, changed, frame, self._max_reuse)
        running = wanted[: int(min(len(wanted), room(needed, len(wanted))))]
        answers = recall(tracks, self._classes, frame)
        if len(running) < len(wanted):
            answers.stop[wanted[len(running) :]] = DEADLINE
            # A target was certified on streams in which unsure tracks did get their looks.
            doubtful = wanted[len(running) : None if self._policy.target_accuracy else needed]
            self._turn_down(answers, tracks, doubtful)
        if len(running):
            ran, own = tracks[running], answer(running)
            new = remember(self._policy, ran, own, change.take(running), frame, self._max_reuse)
            ran["samples"] = samples[running]
            for column, values in zip(answers, new, strict=True):
                column[running] = values
            for at, track, reason in zip(running.tolist(), ran, own.reason, strict=True):
                if ids[at] is None:  # the stream's threshold was certified on whole tracks
                    answers.reason[at] = reason
                else:
                    self._known[ids[at]] = frame, track.tobytes()
        return answers

    def pass_over(self, ids: Sequence[Hashable]) -> Decisions:
        """The last answers of regions that there is no time even to compare. None is accepted."""
        tracks = self._read(ids)
        answers = recall(tracks, self._classes, self._frame)
        answers.stop[:] = DEADLINE
        self._turn_down(answers, tracks, np.arange(len(ids)))
        return answers

    def _read(self, ids: Sequence[Hashable]) -> np.ndarray:
        records = []
        for id in ids:
            seen, record = self._known.pop(id, self._unseen)
            if seen:
                self._known[id] = self._frame, record
            records.append(record)
        return np.frombuffer(bytearray().join(records), self._type)

    @staticmethod
    def _turn_down(answers: Decisions, tracks: np.ndarray, places: np.ndarray) -> None:
        answers.reason[places] = np.maximum(answers.reason[places], UNSURE)
        answers.age[tracks["looked"] == 0] = -1
