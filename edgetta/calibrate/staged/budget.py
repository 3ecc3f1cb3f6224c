"""Budgets in passes or in milliseconds, and the measured costs behind the latter."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from edgetta.imaging.views import Preprocessing, Size
from edgetta.policy.presets import FIRST, corners, drawn, shifts
from edgetta.policy.schema import MAIN
from edgetta.replay.bank import Bank
from edgetta.runtime.timing import time_stage

_MOST_VIEWS = 10
_TIMED_IMAGES = 7
_RESIZING = 0.15  # of a pass: about what a CPU takes to make a view of a camera's frame


@dataclass(frozen=True)
class Budget:
    """A ceiling on the mean cost of a frame, and what a stage of so many views of a size costs."""

    limit: float
    cost: Callable[[Size | None, int], float]
    second_model_cost: float = 1.0  # of one pass of an ensemble's second model
    overhead: float = 0.0  # what a view takes beside the model, in passes, if `cost` leaves it out

    @staticmethod
    def in_passes(
        limit: float, preprocessing: Preprocessing, second_model_cost: float = 1.0
    ) -> "Budget":
        def cost(size: Size | None, views: int) -> float:
            return views * preprocessing.passes(size)

        return Budget(limit, cost, second_model_cost, _RESIZING)

    def effort(self, size: Size | None, views: int) -> float:
        """About the time that a stage takes, in passes."""
        return self.cost(size, views) / self.cost(None, 1) + self.overhead * views

    @property
    def has_cheap_batches(self) -> bool:
        return self.cost(None, 4) < 2 * self.cost(None, 1)


def measure_budget(bank: Bank, milliseconds: float) -> Budget:
    counts = {None: range(1, _MOST_VIEWS + 1)} | dict.fromkeys(
        bank.engine.main.other_sizes, range(1, 5, 3)
    )
    stages = [(MAIN, size, count) for size, some in counts.items() for count in some]
    times = dict(zip(stages, _stage_ms(bank, stages), strict=True))
    costs = {
        size: np.maximum.accumulate([times[MAIN, size, n] for n in some])
        for size, some in counts.items()
    }
    return Budget(
        milliseconds, lambda size, views: float(np.interp(views, counts[size], costs[size]))
    )


def relative_cost(bank: Bank, model: str) -> float:
    """One pass of `model`, in passes of the main one."""
    main, other = _stage_ms(bank, [(MAIN, None, 1), (model, None, 1)])
    return round(float(other / main), 3)


def _stage_ms(bank: Bank, stages: list[tuple[str, Size | None, int]]) -> np.ndarray:
    """The median time of each (model, size, views) stage on the bank's images, upload included."""
    views = FIRST, *corners(0.875), *shifts(1 / 16), *drawn("crop", 1)  # none shares a resize
    times = np.empty((_TIMED_IMAGES, len(stages)))
    for turn, row in enumerate(np.linspace(0, len(bank.rows) - 1, _TIMED_IMAGES).astype(int)):
        image = bank.data.image(row)
        for index, (model, size, count) in enumerate(stages):
            sized = [replace(view, size=size) for view in views[:count]]
            upload, (run,) = time_stage(bank.engine, model, sized, image, runs=1)
            times[turn, index] = upload + run
    return np.median(times, axis=0) * 1000
