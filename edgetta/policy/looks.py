"""What the decision asks for, and what it gets back."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from edgetta.imaging.quality import Inspect
from edgetta.imaging.views import Size, View


class Network(NamedTuple):
    """A model at one input size. Every look that runs on it costs the same."""

    model: str
    size: Size | None = None


class Look(NamedTuple):
    """One run of a model on one view of a frame."""

    model: str
    view: View

    @property
    def network(self) -> Network:
        return Network(self.model, self.view.size)


def looks_of(model: str, views: tuple[View, ...]) -> tuple[Look, ...]:
    return tuple(Look(model, view) for view in views)


@lru_cache(maxsize=1024)
def views_of(looks: tuple[Look, ...]) -> tuple[View, ...]:
    """The same tuple each time, by which a GPU backend knows that its jobs have not changed."""
    return tuple(look.view for look in looks)


class Outputs(NamedTuple):
    """What some looks gave for n frames. All but the logits are None unless they were wanted."""

    logits: np.ndarray  # (n, looks, classes)
    features: Any = None  # (n, looks, features): the vector under the model's last layer
    quality: Any = None  # (n, looks, 3): the view's contrast, sharpness and clipped share
    picture: Any = None  # (n, looks, 2): that contrast and share, without any padding


Fetch = Callable[[Sequence[Look], np.ndarray, Inspect], Outputs]
"""(looks, the rows of the frames, what is wanted beside the logits)"""


class Request(NamedTuple):
    """The looks of one stage, for the frames that have reached it."""

    stage: int
    looks: tuple[Look, ...]
    rows: np.ndarray
    want: Inspect
    stress: np.ndarray | None  # of each frame; None before the first stage
    passes: float  # that each has had so far


class Reply(NamedTuple):
    """For some of a request's frames, the outputs of as many of its looks as were allowed."""

    places: np.ndarray | None  # in the request's rows; None for all of them
    outputs: Outputs | None  # None if no look was allowed, which cannot be so of the first stage
    stop: int  # why the other looks were not, if there are others
