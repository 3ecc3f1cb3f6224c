"""Running a model over a labelled set's view 0."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from edgetta.data.sets import LabelledSet
from edgetta.errors import EdgettaError
from edgetta.export.graphs.checks import Run
from edgetta.export.result import Row
from edgetta.imaging.frames import describe_array
from edgetta.imaging.resample import make_views
from edgetta.imaging.views import Preprocessing, View, share_cut_off
from edgetta.policy.words import describe_preprocessing
from edgetta.progress import progress
from edgetta.replay.metrics import balanced_accuracy

_BATCH_PIXELS = 8 * 224 * 224
CLEARLY = 3.0
"""Standard errors."""


def batches(data: LabelledSet, preprocessing: Preprocessing, title: str) -> Iterator[np.ndarray]:
    """View 0 of every image, a few at a time, behind a progress bar."""
    size = max(1, min(64, _BATCH_PIXELS // math.prod(preprocessing.input_size[1:])))
    with progress(title, len(data)) as advance:
        for start in range(0, len(data), size):
            frames = (
                describe_array(data.image(i)) for i in range(start, min(len(data), start + size))
            )
            batch = np.concatenate([make_views(frame, [View()], preprocessing) for frame in frames])
            yield batch
            advance(len(batch))


def describe_fitting(preprocessing: Preprocessing, data: LabelledSet | None) -> str:
    """How a frame becomes the model's input, and how much of the user's images that loses."""
    text = describe_preprocessing(preprocessing)
    if data is None:
        return text
    lost = np.median([share_cut_off(View(), preprocessing, *shape) for shape in data.some_shapes()])
    return f"{text} That cuts off {lost:.0%} of a typical image of yours." if lost > 0.005 else text


def is_clearly_better(rival: np.ndarray, own: np.ndarray, by: float = 0) -> bool:
    """By a sign test on which images each gets right, and by at least the share `by` of them."""
    gain = int(rival.sum()) - int(own.sum())
    return gain > CLEARLY * math.sqrt(np.sum(rival != own)) and gain >= by * len(own)


def balance_row(guesses: np.ndarray, truth: np.ndarray, names: Sequence[str]) -> Row:
    """What keeps a set with one common class from flattering top-1."""
    counts = np.bincount(truth)
    always = (
        f"always saying {names[int(counts.argmax())]!r} would get a top-1 of "
        f"{counts.max() / len(truth):.1%}"
    )
    balanced = balanced_accuracy(guesses, truth)
    return "balanced accuracy", f"{balanced:.2%}", f"the classes' mean recall; {always}"


def predict(run: Run, data: LabelledSet, preprocessing: Preprocessing, title: str) -> np.ndarray:
    """Each image's top class."""
    found = []
    for batch in batches(data, preprocessing, title):
        logits = run(batch)
        if not np.isfinite(logits).all():
            raise EdgettaError(
                f"{title}: the model's outputs are not finite.",
                "Check the weights, --mean and --std, or use --precision fp32.",
            )
        found.append(logits.argmax(axis=1))
    return np.concatenate(found)
