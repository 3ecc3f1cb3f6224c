"""What the models made of some labelled images, kept in the bundle so that `teach` needs no images.

Logits are the graph's own, before any correction, so they stay true however often it is taught.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from edgetta.bundle.manifest import Manifest, Model
from edgetta.bundle.write import to_npz
from edgetta.imaging.quality import Inspect
from edgetta.imaging.views import CropMode
from edgetta.policy.looks import Look
from edgetta.replay.bank import Bank

_LEAST_KEPT = 1000
_MOST_BYTES = 32 << 20
_LARGEST_HALF = float(np.finfo(np.float16).max)
_BY_IMAGE = "labels", "digests", "groups", "lesson", "unfitted", "after_lessons"


class FittedLook(NamedTuple):
    look: Look
    fit: CropMode | None  # of the policies that take it


class Recorded(NamedTuple):
    """One look at some of the images."""

    rows: np.ndarray
    logits: np.ndarray
    features: np.ndarray
    quality: np.ndarray
    picture: np.ndarray


@dataclass(frozen=True, eq=False)
class Examples:
    labels: np.ndarray
    digests: np.ndarray  # (images, bytes), of their pixels
    groups: np.ndarray  # as `LabelledSet.samples`
    lesson: np.ndarray  # counted from 1; 0 for a calibration image
    unfitted: np.ndarray  # whether no policy's stages were fitted on it
    after_lessons: np.ndarray  # whether the bundle had been taught when it was recorded
    looks: Mapping[FittedLook, Recorded]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Examples":
        places = np.full(len(self), -1)
        places[rows] = np.arange(len(rows))
        looks = {
            key: Recorded(places[seen.rows[kept]], *(column[kept] for column in seen[1:]))
            for key, seen in self.looks.items()
            if (kept := places[seen.rows] >= 0).any()
        }
        return Examples(**{name: getattr(self, name)[rows] for name in _BY_IMAGE}, looks=looks)

    @staticmethod
    def join(parts: Sequence["Examples"]) -> "Examples":
        columns = {name: [getattr(part, name) for part in parts] for name in _BY_IMAGE}
        pieces: dict[FittedLook, list[Recorded]] = {}
        start = 0
        for at, part in enumerate(parts):
            columns["groups"][at] = np.unique(part.groups, return_inverse=True)[1] + start
            for key, seen in part.looks.items():
                pieces.setdefault(key, []).append(seen._replace(rows=seen.rows + start))
            start += len(part)
        looks = {
            key: Recorded(*map(np.concatenate, zip(*each, strict=True)))
            for key, each in pieces.items()
        }
        return Examples(**{name: np.concatenate(columns[name]) for name in _BY_IMAGE}, looks=looks)

    def to_bytes(self) -> bytes:
        arrays = {name: getattr(self, name) for name in _BY_IMAGE}
        for at, seen in enumerate(self.looks.values()):
            arrays |= {f"{name}_{at}": column for name, column in seen._asdict().items()}
        keys = np.frombuffer(msgspec.json.encode(list(self.looks)), np.uint8)
        return to_npz(arrays | {"looks": keys})

    @staticmethod
    def from_stored(arrays: Mapping[str, np.ndarray]) -> "Examples":
        keys = msgspec.json.decode(arrays["looks"].tobytes(), type=list[FittedLook])
        looks = {
            key: Recorded(*(arrays[f"{name}_{at}"] for name in Recorded._fields))
            for at, key in enumerate(keys)
        }
        return Examples(**{name: arrays[name] for name in _BY_IMAGE}, looks=looks)


def record(
    bank: Bank,
    policy_fit: CropMode | None,
    rows: np.ndarray,
    looks: Mapping[Look, np.ndarray],
    lesson: int,
    unfitted: np.ndarray,
) -> Examples:
    """These rows of the bank. `looks` says, of each look, at which places in `rows` to take it."""
    recorded = {}
    if everywhere := [look for look, places in looks.items() if len(places) == len(rows)]:
        bank.fill(everywhere, rows, Inspect.FEATURES)  # so that each image is decoded once
    for look, places in looks.items():
        outputs = bank.outputs([look], rows[places], Inspect.FEATURES_AND_QUALITY)
        logits, features, quality, picture = (each[:, 0] for each in outputs)
        if correction := bank.engine.correction(look.model):
            own = bank.engine.bundle.manifest.outputs_of(bank.engine.models[look.model][1])
            logits = correction.remove(logits, features, own)
        features = features.astype(
            np.float16 if abs(features).max() < _LARGEST_HALF else np.float32
        )
        copies = logits.copy(), features, quality.copy(), picture.copy()
        recorded[FittedLook(look, policy_fit)] = Recorded(places, *copies)
    data = bank.data
    digests = np.array([np.frombuffer(data.digests[row], np.uint8) for row in rows])
    lessons = np.full(len(rows), lesson)
    after_lessons = np.full(len(rows), bool(bank.engine.bundle.manifest.lessons))
    return Examples(
        data.labels[rows], digests, data.samples[rows], lessons, unfitted, after_lessons, recorded
    )


def most_examples(
    manifest: Manifest, models: Sequence[Model], looks: float, of_a_class: int
) -> int:
    """How many images a bundle keeps of one kind, if each has this many looks."""
    classes = len(manifest.labels)
    each = looks * (4 * classes + 2 * max(model.features for model in models))
    return int(min(max(_LEAST_KEPT, of_a_class * classes), _MOST_BYTES / each))


def evenly(kinds: np.ndarray, most: int) -> np.ndarray:
    """The places of at most `most` images, from each kind in turn, so that none is lost."""
    shuffled = np.random.default_rng(0).permutation(len(kinds))
    order = np.argsort(kinds[shuffled], kind="stable")
    ranked = kinds[shuffled][order]
    turn = np.empty(len(kinds), int)
    turn[order] = np.arange(len(kinds)) - np.searchsorted(ranked, ranked)
    return np.sort(shuffled[np.argsort(turn, kind="stable")[:most]])
