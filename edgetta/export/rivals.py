"""Trying other usual preprocessings on labelled images, to find out if the model's is wrong.

A wrong mean, channel order or size raises no error: it only loses accuracy. So each usual choice,
a rival, is tried on a few images, and the best two on more, to see if one is clearly better.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from edgetta.data.sets import LabelledSet
from edgetta.errors import EdgettaError
from edgetta.export.candidate import Candidate
from edgetta.export.result import Row
from edgetta.export.scoring import CLEARLY, is_clearly_better
from edgetta.export.settings import BYTES, IMAGENET, as_typed
from edgetta.imaging.frames import describe_array
from edgetta.imaging.resample import make_views
from edgetta.imaging.views import Preprocessing, View
from edgetta.options.export import ExportOptions
from edgetta.options.flags import flag_name
from edgetta.policy.fusion import log_softmax
from edgetta.progress import progress
from edgetta.text import get_logger

log = get_logger(__name__)

_NORMALISATIONS = [
    IMAGENET,
    {"mean": (0.5,) * 3, "std": (0.5,) * 3},  # Inception's, and most transformers'
    {"mean": (0.0,) * 3, "std": (1.0,) * 3},
    BYTES,
    BYTES | {"mean": IMAGENET["mean"]},  # Caffe's, and that of Keras's ResNets
]
_SIDES = (32, 48, 64, 96, 128, 160, 224, 288, 384)
_FITS = [{"crop_mode": mode, "crop_pct": 1.0} for mode in ("center", "squash", "border")]
_GEOMETRY = {"input_size", "crop_mode", "crop_pct"}
_GEOMETRY_GAIN = 0.05  # another size or crop than training's often gains a point or two
_SCREENED, _SAMPLED, _FINALISTS = 40, 400, 2  # images for every rival, and for the best few
_AT_ONCE = 4  # images


class _Feed(NamedTuple):
    preprocessing: Preprocessing
    channel_order: str

    def setting(self, name: str) -> Any:
        return getattr(self if name == "channel_order" else self.preprocessing, name)

    def differences(self, other: "_Feed") -> list[str]:
        names = "input_size", "crop_mode", "crop_pct", "mean", "std", "channel_order"
        return [name for name in names if self.setting(name) != other.setting(name)]


def check_preprocessing(
    options: ExportOptions,
    candidate: Candidate,
    data: LabelledSet,
    truth: np.ndarray,
    predicted: np.ndarray,
) -> Row:
    """Fail if another is clearly better than the one that gave the labels `predicted`.

    Where flags gave every setting that would change, the caller knows best, and gets a warning.
    """
    own, *others = feeds = _feeds(candidate)
    rows = np.random.RandomState(0).permutation(len(data))[:_SAMPLED]
    before = predicted[rows] == truth[rows]
    if np.sum(~before) <= CLEARLY**2:
        return "preprocessing", "none clearly better", "too few mistakes for another to mend"
    screened = rows[:_SCREENED]
    rivals = _finalists(candidate, feeds, data.subset(screened), truth[screened])
    right = list(_try(candidate, rivals, data.subset(rows), truth[rows])[0]) if rivals else []
    for rival, after in sorted(zip(rivals, right, strict=True), key=lambda pair: -pair[1].sum()):
        names = rival.differences(own)
        if is_clearly_better(after, before, _GEOMETRY_GAIN if _GEOMETRY & set(names) else 0):
            better, now = _as_flags(rival, names), _as_flags(own, names)
            found = (
                f"The preprocessing looks wrong: on {len(rows)} images, top-1 is "
                f"{before.mean():.1%} with {now}, and {after.mean():.1%} with {better}."
            )
            if any(getattr(options, name) is None for name in names):
                flags = " and ".join(map(flag_name, names))
                raise EdgettaError(found, f"Nothing was written. Give {flags}, as in training.")
            log.warning("%s Check how training prepared its images.", found)
            return "preprocessing", "looks wrong", f"better: {better}"
    return "preprocessing", "none clearly better", f"of {len(others)} other usual ones"


def _finalists(
    candidate: Candidate, feeds: list[_Feed], data: LabelledSet, truth: np.ndarray
) -> list[_Feed]:
    """The best few, as far as they come near the model's own, which is the first."""
    right, chances = _try(candidate, feeds, data, truth)
    merits = right.mean(axis=1) + 0.2 * chances.mean(axis=1)
    best = np.argsort(-merits)[:_FINALISTS]
    return [feeds[at] for at in best if at and merits[at] > merits[0] - 0.05]


def _as_flags(feed: _Feed, names: Sequence[str]) -> str:
    return " ".join(f"{flag_name(name)} {as_typed(name, feed.setting(name))}" for name in names)


def _feeds(candidate: Candidate) -> list[_Feed]:
    """The model's own, and then the others. A size or a crop has rivals only if it was assumed."""
    own, order = candidate.preprocessing, candidate.channel_order
    usual, orders, assumed = _NORMALISATIONS, ["rgb", "bgr"], candidate.original.assumed
    if candidate.original.grey:
        usual = [{name: (float(np.mean(v)),) * 3 for name, v in each.items()} for each in usual]
        orders = [order]
    geometries: list[dict[str, Any]] = [*_FITS] if {"crop_mode", "crop_pct"} <= assumed else []
    if "input_size" in assumed and candidate.other_sizes:
        geometries += [{"input_size": (3, side, side)} for side in _SIDES]
    feeds = [
        _Feed(own, order),
        *(_Feed(replace(own, **each), other) for each in [{}, *usual] for other in orders),
        *(_Feed(replace(own, **each), order) for each in geometries),
    ]
    return list(dict.fromkeys(feeds))


def _try(
    candidate: Candidate, feeds: list[_Feed], data: LabelledSet, truth: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(feeds, images): whether the label is right, and the true class's probability."""
    right, chances = np.zeros((len(feeds), len(data)), bool), np.zeros((len(feeds), len(data)))
    with progress("Checking the preprocessing", len(data)) as advance:
        for start in range(0, len(data), _AT_ONCE):
            rows = np.arange(start, min(len(data), start + _AT_ONCE))
            frames = [describe_array(data.image(row)) for row in rows.tolist()]
            for at, (settings, order) in enumerate(feeds):
                inputs = np.concatenate([make_views(frame, [View()], settings) for frame in frames])
                if order != candidate.channel_order:
                    inputs = inputs[:, ::-1].copy()
                try:
                    logits = candidate.run(inputs)
                except EdgettaError:  # the model does not take this size
                    continue
                scores = log_softmax(np.nan_to_num(logits, posinf=0, neginf=0))
                right[at, rows] = scores.argmax(axis=1) == truth[rows]
                chances[at, rows] = np.exp(scores[np.arange(len(rows)), truth[rows]])
            advance(len(rows))
    return right, chances
