"""A score's mean over more objects than the window holds, in which chance counts for less."""

import math


class Lasting:
    def __init__(self, objects: int) -> None:
        self._objects, self._count, self._mean = objects, 0, 0.0

    def mean(self, count: int, now: float) -> float:
        """Take in the present score. `count` is that of all objects so far."""
        self._mean += (now - self._mean) * -math.expm1((self._count - count) / self._objects)
        self._count = count
        return self._mean

    def forget(self) -> None:
        self._mean = 0.0
