"""Labelled tracks, replayed through the code that live streams use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgetta.data.sets import LabelledSet
from edgetta.errors import EdgettaError
from edgetta.imaging.boxes import Regions
from edgetta.imaging.change import sample
from edgetta.imaging.frames import describe_array
from edgetta.imaging.prefetch import prefetch
from edgetta.policy.answers import Decisions
from edgetta.policy.schema import Policy
from edgetta.replay.bank import Bank
from edgetta.runtime.tracks import Tracks


class Steadiness(NamedTuple):
    """How labels behave over time, on tracks that are laid end to end."""

    flips: int  # changes of label between two frames of one track that have the same true class
    frames_to_follow: float | None  # until the label is first right, after the true class changes
    first_frame_top1: float  # on the first frame of each track


def list_tracks(images: LabelledSet) -> list[np.ndarray]:
    """Each group's rows, in the set's order."""
    groups = np.arange(len(images)) if images.groups is None else images.groups
    order = np.argsort(groups, kind="stable")
    tracks = np.split(order, np.flatnonzero(groups[order][1:] != groups[order][:-1]) + 1)
    # An object is in a picture once, so a group with two boxes of one picture is no track.
    places = set(zip(groups.tolist(), images.files or range(len(images)), strict=True))
    if len(tracks) == len(images) or (images.boxes is not None and len(places) < len(images)):
        raise EdgettaError(
            "--stream needs tracks, and these images are not in groups of one object each.",
            "Give a CSV with a group column, or an .npz with groups: one group for each object or "
            "clip, with its frames in order.",
        )
    return sorted(tracks, key=lambda rows: rows[0])


def steadiness(index: np.ndarray, labels: np.ndarray, tracks: Sequence[np.ndarray]) -> Steadiness:
    """`index` holds the answers for the tracks' frames in turn; `labels` is for the whole set."""
    truth, starts = labels[np.concatenate(tracks)], np.cumsum([0, *map(len, tracks[:-1])])
    same = truth[1:] == truth[:-1]
    changes = np.flatnonzero(~same) + 1
    same[starts[1:] - 1] = False
    right = index == truth
    waits = [
        int(part.argmax()) if part.any() else len(part) for part in np.split(right, changes)[1:]
    ]
    flips = int(np.sum(same & (index[1:] != index[:-1])))
    return Steadiness(flips, float(np.mean(waits)) if waits else None, float(right[starts].mean()))


class TrackReplay:
    """A stream answers a frame as a still is answered, so each frame's answer is found once."""

    def __init__(self, bank: Bank) -> None:
        self.bank, self.tracks = bank, list_tracks(bank.data)
        images = prefetch(bank.data.image, bank.rows.tolist(), np.size)
        self._samples = [sample(Regions([describe_array(image)])) for image in images]

    def tracks_among(self, rows: np.ndarray) -> list[np.ndarray]:
        """The tracks that have a frame among `rows`."""
        chosen = np.isin(self.bank.rows, rows)
        return [track for track in self.tracks if chosen[track].any()]

    def run(
        self, policy: Policy, tracks: Sequence[np.ndarray], stills: Decisions, with_ids: bool = True
    ) -> Decisions:
        """A row for each frame of these tracks in turn, as `stills` has.

        Without ids, the tracks make one long clip.
        """
        stream, answers = Tracks(policy, self.bank.classes), list[Decisions]()
        for number, rows in enumerate(tracks):
            for row in rows.tolist():
                stream.next_frame()
                own = stills.take([len(answers)])
                answers.append(stream.follow([number * with_ids], self._samples[row], own.take))
        return Decisions.join(answers)
