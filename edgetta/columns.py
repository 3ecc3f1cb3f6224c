"""Read-only arrays that are made once.

For one frame, a call to numpy costs as much as the work that it does, and the decision makes some
dozens. `benchmarks.host` measures that.
"""

from functools import lru_cache

import numpy as np


@lru_cache(maxsize=1024, typed=True)
def repeated(value: float, count: int) -> np.ndarray:
    return np.broadcast_to(value, count)


@lru_cache(maxsize=64)
def row_numbers(count: int, step: int = 1) -> np.ndarray:
    numbers = np.arange(count) * step
    numbers.flags.writeable = False
    return numbers
