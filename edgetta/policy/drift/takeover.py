"""Noticing that a class that `teach` added may be taking the other classes' frames.

Photos of one class cannot show what is the class and what is the camera. If they were taken through
a mesh, say, every frame of that camera may get the new label, and all look usual for it. Nothing
tells that from a true batch of the class, so neither is accepted until a lesson has shown the other
classes beside it. Until then the class is called unconfirmed.
"""

from collections.abc import Sequence

import numpy as np

from edgetta.policy.drift.sightings import LEAST_OBJECTS

_MOST_TAKEN = 1 / 3  # of the objects that would be other classes' in an even mix


class Takeover:
    def __init__(self, unconfirmed: Sequence[int], watched: np.ndarray) -> None:
        """`watched` marks the classes whose objects are counted. No other can be vouched for."""
        self._unconfirmed = np.isin(np.arange(len(watched)), unconfirmed)
        self._unwatched = self._unconfirmed & ~watched
        even = self._unconfirmed.mean()
        self._most = even + _MOST_TAKEN * (1 - even)
        self.doubted = self._unwatched  # for each class, whether its answers are turned down now

    def judge(self, labels: np.ndarray) -> None:
        """`labels` are the recent objects', oldest first."""
        takes_many = self._unconfirmed[labels[-LEAST_OBJECTS:]].mean() > self._most
        self.doubted = self._unconfirmed if takes_many else self._unwatched
