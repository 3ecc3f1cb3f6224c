"""Noticing that a class that `teach` added may be taking the other classes' frames.

Photos of one class cannot show what is the class and what is the camera. If they were taken through
a mesh, say, every frame of that camera may get the new label, and all look usual for it. Nothing
tells that from a true batch of the class, so neither is accepted until a lesson has shown the other
classes beside it. Until then the class is called unconfirmed.
"""

import numpy as np

from edgetta.policy.drift.monitor import DriftMonitor
from edgetta.policy.drift.sightings import LEAST_OBJECTS

_MOST_TAKEN = 1 / 3  # of the objects that would be other classes' in an even mix


def doubted_classes(unconfirmed: np.ndarray, drift: DriftMonitor | None) -> np.ndarray:
    """Which classes are not accepted now, of those that `unconfirmed` marks.

    Only the drift alarm counts objects, so none is accepted that it does not watch.
    """
    if not drift:
        return unconfirmed
    even, recent = unconfirmed.mean(), drift.recent_labels[-LEAST_OBJECTS:]
    takes_many = unconfirmed[recent].sum() > LEAST_OBJECTS * (even + _MOST_TAKEN * (1 - even))
    return unconfirmed if takes_many else unconfirmed & ~drift.watched
