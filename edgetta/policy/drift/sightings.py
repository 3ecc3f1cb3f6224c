"""Telling which of the recent frames show the same object, so that it counts once.

No track ids are needed, and objects may take turns, as boxes and cameras do. A frame shows an
earlier object if both its features and its pixels are near that object's last ones. Neither is
enough alone: fog makes all objects alike to a model, and a rig gives all parts like pixels.

Parts that look alike would still be taken for one object, once the light has made them all odd in
the same way. So an object may change only so much before it counts again. Near copies cost it
nothing. Larger steps cost more, and more still if several objects could have made them,
unless the likeliest is the one seen last: an object that moves is most like its own last frame.
"""

import numpy as np

from edgetta.imaging.change import SKETCH, difference
from edgetta.policy.drift.reference import signs_of

WINDOW, LEAST_OBJECTS = 100, 20
_IN_VIEW = WINDOW  # frames or boxes, since an object that is still there was last seen
_SETTLED = 500  # frames or boxes with no new object
# A frame's change of features and of pixels, as shares of these, must add up to under 1.
_OTHER_FEATURES = 0.7  # of the squared distance between two unrelated frames that are as odd
_OTHER_PIXELS = 1.4  # as `imaging.change` measures them
_COPY_PIXELS = 0.2
_MOST_COST = 60  # a step twice as large as a copy's costs 1, and one three times as large 4
_FORGIVEN = 0.025  # of the cost at each full step, so that gentle movement may go on for ever


class RecentObjects:
    """The last `WINDOW` different objects, each at a place of its own."""

    def __init__(self, basis: np.ndarray) -> None:
        self._signs = signs_of(basis)
        self._points = np.zeros((WINDOW, len(self._signs)))  # float32 loses a steady rig's steps
        self._sketches = np.zeros((WINDOW, SKETCH), np.float32)
        self._lengths, self._squares, self._costs = np.zeros((3, WINDOW))
        self.sightings, self._last_seen = np.zeros((2, WINDOW), int)
        self.count = self._frames = 0  # of all objects and all frames so far
        self._last_new = self._forgotten_until = 0  # as values of `_frames`

    def oldest_first(self) -> np.ndarray:
        places = np.arange(max(0, self.count - WINDOW), self.count) % WINDOW
        return places[self._last_seen[places] > self._forgotten_until]

    def may_have_split(self, places: np.ndarray) -> np.ndarray:
        """Which of these objects moved and then left, and so may have gone on at another place."""
        return (self._costs[places] > 0) & (self._last_seen[places] <= self._frames - _IN_VIEW)

    def restless(self, places: np.ndarray) -> np.ndarray:
        """Which of these objects have used up much of the change that one place allows."""
        return self._costs[places] > _MOST_COST / 4

    def forget_if_settled(self) -> bool:
        """Where many objects stay in view and no new ones come, nothing else pushes out the old."""
        if self._frames - self._last_new > _SETTLED:
            until = self._frames - _IN_VIEW
            if np.count_nonzero(self._last_seen > until) >= LEAST_OBJECTS:
                self._forgotten_until = until
                return True
        return False

    def add(self, point: np.ndarray, square: float, copy_within: float, sketch: np.ndarray) -> int:
        """The place of a frame's object.

        `point` is its features and then their parts along the basis, as in `reference.distances`.
        `square` is its squared distance to its class's mean.
        """
        signed = point * self._signs
        length, held = np.einsum("f,f", point, signed), slice(self.count)
        apart = self._lengths[held] + length - 2 * np.einsum("kf,f->k", self._points[held], signed)
        at = self._follow(apart, square, copy_within, sketch)
        if at is None:
            at, self.count = self.count % WINDOW, self.count + 1
            self.sightings[at], self._costs[at], self._last_new = 0, 0, self._frames
        self._points[at], self._lengths[at] = point, length
        self._squares[at], self._sketches[at] = square, sketch
        self._frames += 1
        self._last_seen[at] = self._frames
        self.sightings[at] += 1
        return at

    def _follow(
        self, apart: np.ndarray, square: float, copy_within: float, sketch: np.ndarray
    ) -> int | None:
        """The place of the earlier object that this frame is a step of, which pays for the step."""
        unlike = apart / (_OTHER_FEATURES * (self._squares[: self.count] + square))
        near = np.flatnonzero(unlike < 1)
        if not len(near):
            return None
        pixels = difference(self._sketches[near], sketch[None])
        unlike = unlike[near] + pixels / _OTHER_PIXELS
        features = apart[near] / (copy_within * (1 + pixels))  # they move with the pixels
        steps = np.maximum(features, pixels / _COPY_PIXELS)  # as multiples of a copy's
        seen = self._last_seen[near] * (unlike < 1)
        rivals = 1 if unlike.argmin() == seen.argmax() else np.count_nonzero(seen)
        costs = rivals * np.maximum(0, steps - 1) ** 2
        possible = np.flatnonzero((unlike < 1) & (self._costs[near] + costs <= _MOST_COST))
        if not len(possible):
            return None
        best = possible[(unlike + (costs > 0))[possible].argmin()]  # copies come first
        at = int(near[best])
        self._costs[at] += costs[best] - _FORGIVEN * min(1, steps[best]) ** 2 * self._costs[at]
        return at
