"""Trying the other usual means, stds and channel order on labelled images."""

from typing import NamedTuple

import numpy as np

from edgetta.data.sets import LabelledSet
from edgetta.export.candidate import Candidate
from edgetta.export.options import Row
from edgetta.export.scoring import batches
from edgetta.export.settings import BYTES, IMAGENET
from edgetta.policy.fusion import log_softmax
from edgetta.text import get_logger

log = get_logger(__name__)

_USUAL = [
    IMAGENET,
    {"mean": (0.5,) * 3, "std": (0.5,) * 3},  # Inception's, and most transformers'
    {"mean": (0.0,) * 3, "std": (1.0,) * 3},
    BYTES,
    BYTES | {"mean": IMAGENET["mean"]},  # Caffe's, and that of Keras's ResNets
]
_SCREENED, _SAMPLED, _FINALISTS = 40, 400, 2  # images for every rival, and for the best few
_CLEARLY = 3.0  # standard errors


class _Feed(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    order: str


def check_normalisation(
    candidate: Candidate, data: LabelledSet, truth: np.ndarray, predicted: np.ndarray
) -> Row:
    """Warn if another is clearly better than the one that gave the labels `predicted`."""
    own, *others = feeds = _feeds(candidate)
    rows = np.random.RandomState(0).permutation(len(data))[:_SAMPLED]
    if rivals := _finalists(
        candidate, feeds, data.subset(rows[:_SCREENED]), truth[rows[:_SCREENED]]
    ):
        right, _ = _try(candidate, rivals, data.subset(rows), truth[rows])
        best = right.sum(axis=1).argmax()
        before, after = predicted[rows] == truth[rows], right[best]
        if after.sum() - before.sum() > _CLEARLY * np.sqrt(np.sum(after != before)):
            flags = _as_flags(rivals[best], own)
            log.warning(
                "The preprocessing looks wrong: on %d images, top-1 is %.1f%%, and "
                "%.1f%% with %s. Check how training prepared its images.",
                len(rows),
                100 * before.mean(),
                100 * after.mean(),
                flags,
            )
            return "preprocessing", "looks wrong", f"better: {flags}"
    tried = f"of {len(others)} other usual means, stds and channel orders"
    return "preprocessing", "none clearly better", tried


def _finalists(
    candidate: Candidate, feeds: list[_Feed], data: LabelledSet, truth: np.ndarray
) -> list[_Feed]:
    """The best few, as far as they come near the model's own, which is the first."""
    right, chances = _try(candidate, feeds, data, truth)
    merits = right.mean(axis=1) + 0.2 * chances.mean(axis=1)
    best = np.argsort(-merits)[:_FINALISTS]
    return [feeds[at] for at in best if at and merits[at] > merits[0] - 0.05]


def _as_flags(feed: _Feed, own: _Feed) -> str:
    mean, std = (" ".join(f"{x:.6g}" for x in values) for values in (feed.mean, feed.std))
    order = "" if feed.order == own.order else f" --channel-order {feed.order}"
    return f"--mean {mean} --std {std}{order}"


def _feeds(candidate: Candidate) -> list[_Feed]:
    """The model's own, and then the others that could differ from it."""
    own = _Feed(candidate.preprocessing.mean, candidate.preprocessing.std, candidate.channel_order)
    usual, orders = [(each["mean"], each["std"]) for each in _USUAL], ["rgb", "bgr"]
    if candidate.original.grey:
        usual = [((np.mean(mean),) * 3, (np.mean(std),) * 3) for mean, std in usual]
        orders = [own.order]
    others = (_Feed(mean, std, order) for mean, std in [own[:2], *usual] for order in orders)
    return list(dict.fromkeys([own, *others]))


def _try(
    candidate: Candidate, feeds: list[_Feed], data: LabelledSet, truth: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(feeds, images): whether the label is right, and the true class's probability."""
    settings, parts = candidate.preprocessing, []
    for batch in batches(data, settings, "Checking the preprocessing"):
        pixels = batch * _planes(settings.std) + _planes(settings.mean)
        inputs = ((pixels - _planes(feed.mean)) / _planes(feed.std) for feed in feeds)
        parts.append(
            [
                candidate.run(
                    each if feed.order == candidate.channel_order else each[:, ::-1].copy()
                )
                for feed, each in zip(feeds, inputs, strict=True)
            ]
        )
    scores = log_softmax(np.nan_to_num(np.concatenate(parts, axis=1), posinf=0, neginf=0))
    return scores.argmax(axis=2) == truth, np.exp(scores[:, np.arange(len(truth)), truth])


def _planes(values: tuple[float, ...]) -> np.ndarray:
    return np.array(values, np.float32)[:, None, None]
