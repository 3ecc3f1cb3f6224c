"""Choosing the frames that are most worth labelling, out of any number, in bounded memory.

A frame's worth is the model's doubt about it. That is scaled down by its likeness to the frames
already chosen, so that one hard moment of a clip does not fill the list. For a lesson, the classes
take turns, since one that is never hard would be left out.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from edgetta.imaging.change import difference, sketch
from edgetta.runtime.prediction import Prediction

MOST_HARDEST = 5000
_LEAST_KEPT = 100
_OTHER_SCENE = 0.5  # a frame that differs less from the chosen ones does not take its class's turn
_LEAST_DIFFERENCE = 0.01  # of frames that are not copies, so that they still rank by their doubt


class Seen(NamedTuple):
    place: int
    prediction: Prediction
    samples: np.ndarray  # as from `imaging.change`


def hardest(frames: Iterable[Seen], count: int, every_class: bool = False) -> list[Seen]:
    """The hardest first. Of several copies, only the first is given."""
    kept, most = list[Seen](), max(2 * count, _LEAST_KEPT)
    for frame in frames:
        kept.append(frame)
        if len(kept) == 2 * most:
            kept = _choose(kept, most, every_class)
    return sorted(_choose(kept, count, every_class), key=lambda each: -_doubt(each.prediction))


def _choose(frames: list[Seen], count: int, every_class: bool) -> list[Seen]:
    frames = list({each.samples.tobytes(): each for each in reversed(frames)}.values())[::-1]
    if len(frames) <= count:
        return frames
    sketches = sketch(np.array([each.samples for each in frames]))
    doubts = np.array([_doubt(each.prediction) for each in frames])
    labels, turns = np.array([each.prediction.index for each in frames]), np.zeros(len(frames))
    unlikeness, chosen = np.ones(len(frames)), list[int]()
    for _ in range(count):
        worth = np.where(doubts < 0, doubts, doubts * np.maximum(unlikeness, _LEAST_DIFFERENCE))
        worth[chosen] = -np.inf
        if every_class and (fresh := (worth >= 0) & (unlikeness > _OTHER_SCENE)).any():
            worth[~fresh | (turns > turns[fresh].min())] = -np.inf
        chosen.append(int(worth.argmax()))
        turns += labels == labels[chosen[-1]]
        unlikeness = np.minimum(unlikeness, difference(sketches[chosen[-1:]], sketches))
    return [frames[at] for at in sorted(chosen)]


def _doubt(prediction: Prediction) -> float:
    """An unknown object counts as a toss-up. Nobody can label a bad frame."""
    doubt, reason = 1 - prediction.confidence, prediction.reason
    return -1 if reason == "bad frame" else max(doubt, 0.5 * (reason == "unknown"))
