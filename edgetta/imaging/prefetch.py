"""Decoding ahead of the consumer, and pooling frames into batches, in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Made = TypeVar("Made")

QUEUE_BYTES = 64 << 20
"""A queue stops growing once it holds this much, so it is over by one image at most."""
_AHEAD = 16  # at least a pool, or the consumer would wait for the end of each


def prefetch(
    function: Callable[[Item], Made], items: Iterable[Item], size: Callable[[Made], int]
) -> Iterator[Made]:
    """`map(function, items)` on another thread. `size` gives a result's bytes.

    Results keep their order, and an exception is raised at its own item's place.
    """
    room, held, stopped = threading.Condition(), 0, False

    def hold(change: int) -> None:
        nonlocal held
        with room:
            held += change
            room.notify()

    def work(item: Item) -> Any:
        with room:
            room.wait_for(lambda: held < QUEUE_BYTES or stopped)
        if stopped:
            return None
        made = function(item)
        hold(size(made))
        return made

    def take() -> Made:
        made = pending.popleft().result()
        hold(-size(made))
        return made

    pool = ThreadPoolExecutor(1, thread_name_prefix="edgetta-prefetch")
    pending: deque[Future[Made]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _AHEAD:
                yield take()
        while pending:
            yield take()
    finally:
        stopped = True
        hold(0)
        pool.shutdown(cancel_futures=True)


def pooled(items: Iterable[Item], most: float, size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Lists of up to `most` items, cut short where they reach `QUEUE_BYTES`."""
    pool: list[Item] = []
    held = 0
    for item in items:
        pool.append(item)
        held += size(item)
        if len(pool) >= most or held >= QUEUE_BYTES:
            yield pool
            pool, held = [], 0
    if pool:
        yield pool
