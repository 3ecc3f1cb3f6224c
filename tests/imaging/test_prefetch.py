import itertools
import threading

import pytest

from edgetta.imaging.prefetch import QUEUE_BYTES, pooled, prefetch


def test_a_queue_of_large_images_holds_one_and_a_pool_closes_early():
    made, made_one = [], threading.Semaphore(0)

    def decode(item):
        made.append(item)
        made_one.release()
        return item

    results = prefetch(decode, range(20), lambda _: QUEUE_BYTES)
    assert next(results) == 0 and made_one.acquire() and made_one.acquire()
    assert not made_one.acquire(timeout=0.2) and made == [0, 1]
    assert list(results) == list(range(1, 20))
    sizes = [1, 1, 1, 1, QUEUE_BYTES, 1]
    assert list(pooled(sizes, 3, int)) == [[1, 1, 1], [1, QUEUE_BYTES], [1]]


def test_it_runs_a_bounded_way_ahead_and_stops_when_closed():
    items, threads = itertools.count(), []
    results = prefetch(lambda _: threads.append(threading.current_thread()), items, bool)
    next(results)
    results.close()
    assert next(items) == 17
    assert not threads[0].is_alive()


def test_an_error_comes_at_its_own_item():
    results = prefetch(lambda item: 6 // item, [3, 2, 0, 1], int)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
