"""Which views may run in one call, under the deadline, the cap and the governor."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from edgetta.policy.answers import BUDGET, DEADLINE
from edgetta.policy.looks import Request
from edgetta.policy.schema import Policy
from edgetta.runtime.driver import Grant
from edgetta.runtime.limits.costs import Clock, Costs
from edgetta.runtime.limits.governor import Governor

_ROUNDING = 1e-9
_CHORE_MARGIN = 1.5  # times what it took last
_CHORE_FADING = 0.95  # each time that it is put off, so that one stall does not do so for ever


class Admission:
    """Queued GPU work cannot be cancelled, so a view starts only if it will end in time."""

    def __init__(
        self,
        policy: Policy,
        costs: Costs,
        clock: Clock,
        max_passes: float = math.inf,
        governor: Governor | None = None,
    ) -> None:
        self._stages, self._costs, self._clock = policy.stages, costs, clock
        self._networks = [stage.network for stage in policy.stages]
        self._max_passes, self._governor = max_passes, governor
        self._due = math.inf
        self._began = self._running = 0.0  # when the running stage began, and its idle seconds
        self._chore_seconds = 0.0
        self.first_passes_only = self._topping_up = self._ran = False

    def begin(self, due: float) -> None:
        """Start a call that should end by `due` on the clock."""
        self._due, self._running = due, 0.0
        self.first_passes_only = self._topping_up = self._ran = False
        self._costs.next_call()

    def __call__(self, request: Request) -> list[Grant] | None:
        """This is an `Admit`. Extra views go to one frame after another until they run out."""
        index, _, rows, _, stress, passes = request
        count = len(rows)
        now, stage = self.settle(), self._stages[index]
        guaranteed_views = 0 if index else 1
        most = len(stage.views)
        if passes + most * stage.pass_cost > self._max_passes:
            most = max(
                guaranteed_views, int((self._max_passes - passes) / stage.pass_cost + _ROUNDING)
            )
        each = most - guaranteed_views
        extra_views, stop = each * count, BUDGET
        if self._governor:
            if stress is None:
                self._governor.add_frames(count)
                stress = np.zeros(count)
            spare = self._governor.available(index, stress, each * stage.pass_cost)
            extra_views = max(0, min(extra_views, int(spare / stage.pass_cost + _ROUNDING)))
        if extra_views and self._due < math.inf:

            def idle_seconds(extra: int) -> float:
                return self._idle_seconds(index, _share(count, guaranteed_views, most, extra))

            in_time = (
                0
                if self.first_passes_only
                else self._most_that_fit(extra_views, idle_seconds, self._due - now)
            )
            if in_time < extra_views:
                extra_views, stop = in_time, DEADLINE
        if self._governor:
            self._governor.spend(extra_views * stage.pass_cost)
        self._began = now
        if most == len(stage.views) and extra_views == each * count:
            self._running = self._costs.idle_seconds(self._networks[index], count * most)
            return None
        shares = _share(count, guaranteed_views, most, extra_views)
        self._running = self._idle_seconds(index, shares)
        return [Grant(frames, views, BUDGET if views == most else stop) for frames, views in shares]

    def first_passes_that_fit(self, count: int, spare_seconds: float = 0.0) -> int:
        """How many of `count` frames can still get one view, with `spare_seconds` left over."""
        idle_seconds = partial(self._costs.idle_seconds, self._networks[0])
        left = self._due - spare_seconds - self.settle()
        fitting = self._most_that_fit(count, idle_seconds, left)
        if fitting or self._ran:
            return fitting
        # After a stall, one frame shows the pace at which the others can follow.
        return self._most_that_fit(min(1, count), idle_seconds, left, hopeful=True)

    def room_for_tracks(self, needed: int, wanted: int) -> int:
        """How many of a stream's `wanted` first passes fit. The first `needed` have no answer
        without, so one stall does not hold them back."""
        idle_seconds = partial(self._costs.idle_seconds, self._networks[0])
        left = self._due - self.settle()
        least = self._most_that_fit(needed, idle_seconds, left, hopeful=True)
        return max(least, self._most_that_fit(wanted, idle_seconds, left))

    def if_time_allows(self, chore: Callable[[], None]) -> None:
        """For work that can wait for a later call. Its time is not taken for a slow stage's."""
        if self.seconds_left < _CHORE_MARGIN * self._chore_seconds:
            self._chore_seconds *= _CHORE_FADING
            return
        began = self.settle()
        chore()
        self._chore_seconds = self._clock() - began

    @property
    def seconds_left(self) -> float:
        return self._due - self._clock()

    def settle(self) -> float:
        """Record what the last stage cost, gate and fusion included. Returns the time."""
        now = self._clock()
        if self._running:
            if not self._topping_up:  # a call's last few boxes would be a noisy measure
                self._costs.observe(self._running, now - self._began)
            self._topping_up = self.first_passes_only
            self._running, self._ran = 0.0, True
        return now

    def _most_that_fit(
        self, most: int, idle_seconds: Callable[[int], float], left: float, hopeful: bool = False
    ) -> int:
        fits, too_many, trial = 0, most + 1, most
        while too_many - fits > 1:
            if self._costs.estimate(idle_seconds(trial), self._topping_up, hopeful) <= left:
                fits = trial
            else:
                too_many = trial
            trial = (fits + too_many) // 2
        return fits

    def _idle_seconds(self, index: int, shares: list[tuple[int, int]]) -> float:
        network = self._networks[index]
        return sum(self._costs.idle_seconds(network, frames * views) for frames, views in shares)


def _share(count: int, least: int, most: int, extra: int) -> list[tuple[int, int]]:
    """(frames, views of each) when `extra` views raise one frame after another to `most`."""
    full, rest = divmod(extra, most - least) if most > least else (count, 0)
    shares = [(full, most), (int(rest > 0), least + rest), (count - full - (rest > 0), least)]
    return [share for share in shares if share[0]]
