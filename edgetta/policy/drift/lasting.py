"""A score that chance lifts over 1 now and then, and that counts only if it stays there."""

import math


class Lasting:
    """It is averaged over about so many `objects`, but is at most `patience` times the present one.

    So it falls soon after a change has ended, however large that was.
    """

    def __init__(self, objects: int, patience: float) -> None:
        self._objects, self._patience, self._count, self._mean = objects, patience, 0, 0.0

    def score(self, count: int, now: float) -> float:
        """`count` is that of all objects so far."""
        self._mean += (now - self._mean) * -math.expm1((self._count - count) / self._objects)
        self._count = count
        return min(self._patience * now, self._mean)

    def forget(self) -> None:
        self._mean = 0.0
