"""How the files of a run share the pool's threads."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptcore.engine.pool import WorkerPool
from tests.support.servers import wait_for


def test_a_single_file_gets_every_thread():
    all_at_work = threading.Barrier(4, timeout=60)
    arrivals = []
    with WorkerPool(4) as pool:
        pool.each(lambda _: arrivals.append(all_at_work.wait()), range(4))
    assert sorted(arrivals) == [0, 1, 2, 3]


def test_waiting_files_get_a_thread_each_before_one_gets_a_second():
    are_busy, may_go_on = threading.Barrier(3, timeout=60), threading.Event()
    pair, begun = threading.Barrier(2, timeout=60), []

    def keep_busy(_):
        are_busy.wait()
        may_go_on.wait(60)

    def work(file):
        begun.append(file)
        if len(begun) <= 2:
            pair.wait()

    with WorkerPool(2) as pool, ThreadPoolExecutor(3) as files:
        files.submit(pool.each, keep_busy, range(2))
        are_busy.wait()
        for count, letter in enumerate("ab", 1):
            files.submit(pool.each, work, letter * 3)
            wait_for(lambda count=count: pool._executor._work_queue.qsize() >= count)
        may_go_on.set()
        files.shutdown()
    assert sorted(begun[:2]) == ["a", "b"]
    assert sorted(begun) == list("aaabbb")


def test_an_error_is_raised_only_when_no_thread_is_at_work():
    all_at_work, ended = threading.Barrier(3, timeout=60), []

    def work(number):
        all_at_work.wait()
        if number == 0:
            raise ValueError("the first")
        time.sleep(0.1)
        ended.append(number)

    with WorkerPool(3) as pool:
        with pytest.raises(ValueError, match="the first"):
            pool.each(work, range(3))
        assert sorted(ended) == [1, 2]


def test_a_finished_file_is_freed_without_the_garbage_collector():
    """Its reader holds open files, and a thousand readers would use up the descriptors."""

    def work(_):
        pass

    alive = weakref.ref(work)
    gc.disable()
    try:
        with WorkerPool(2) as pool:
            pool.each(work, range(10))
        del work
        assert alive() is None
    finally:
        gc.enable()
