"""The helper threads, and the limit on BLAS that the whole process shares."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import gpuconv
from gpuconv._cpu.runtime import blas, threads

WAIT = 30
"""Seconds before a test that would hang fails instead."""


def blas_threads():
    return set(blas.limits(per_thread=False))


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(WAIT)


@pytest.fixture(autouse=True)
def three_blas_threads():
    if not blas_threads():
        pytest.skip("this BLAS has no process-wide thread limit")
    # In a thread that then ends, so that no thread is left in charge of the limit.
    original = in_thread(threadpool_limits, 3, "blas")
    yield
    left = blas_threads()
    in_thread(original.restore_original_limits)
    assert left == {3}


def layer(seed=0):
    rng = np.random.default_rng(seed)
    return rng.random((4, 16, 40, 40), np.float32), rng.random((16, 16, 3, 3), np.float32)


def test_blocks_overlap_with_blas_on_one_thread():
    together, seen = threading.Barrier(3, timeout=WAIT), []

    def work(block, scratch):
        together.wait()
        seen.append((blas_threads(), id(scratch)))

    threads.run_blocks(work, range(3), 8, 1)
    assert [limits for limits, _ in seen] == [{1}] * 3
    assert len({scratch for _, scratch in seen}) == 3


@pytest.mark.parametrize(("limit", "scratch_bytes"), [(1, 1), (3, 1 << 30)])
def test_the_users_limit_and_scratch_both_bound_the_threads(limit, scratch_bytes):
    seen = set()

    def work(block, scratch):
        seen.add(threading.get_ident())
        np.ones(1 << 18).sum()

    with threadpool_limits(limit, user_api="blas"):
        threads.run_blocks(work, range(50), 8, scratch_bytes)
        assert blas_threads() == {limit}
    assert seen == {threading.get_ident()}


@pytest.mark.parametrize("in_helper", [False, True])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failure_stops_every_thread_before_the_call_ends(failure, in_helper):
    caller, together = threading.get_ident(), threading.Barrier(2, timeout=WAIT)
    started, ended = [], []

    def work(block, scratch):
        started.append(block)
        if block in (0, 99_999):  # Each thread starts from its own end.
            together.wait()
        if (threading.get_ident() != caller) == in_helper:
            raise failure
        np.ones(1 << 20).sum()
        ended.append(block)

    with pytest.raises(failure):
        threads.run_blocks(work, range(100_000), 2, 1)
    assert len(ended) == len(started) - 1 < 50_000


def test_a_call_within_a_shared_call_keeps_to_its_thread():
    together, strayed = threading.Barrier(2, timeout=WAIT), []

    def outer(block, scratch):
        own = threading.get_ident()
        together.wait()
        threads.run_blocks(lambda *_: strayed.append(threading.get_ident() != own), range(99), 3, 1)

    threads.run_blocks(outer, range(2), 2, 1)
    assert strayed == [False] * 198


def test_a_call_that_outlasts_another_still_multiplies_on_one_thread():
    entered, first_done = threading.Event(), threading.Event()

    class Probe:
        shape = (1, 1)

        def __array_ufunc__(self, *args, **options):
            seen.append(blas_threads())

    def slow(block, scratch):
        entered.set()
        assert first_done.wait(WAIT)
        blas.matmul(Probe(), Probe(), np.empty((1, 1)))

    with ThreadPoolExecutor(1) as pool:
        calls, seen = [], []

        def quick(block, scratch):
            calls.append(pool.submit(threads.run_blocks, slow, range(1), 1, 1))
            assert entered.wait(WAIT)

        threads.run_blocks(quick, range(1), 1, 1)
        first_done.set()
        calls[0].result(WAIT)
    assert seen == [{1}]


def test_a_limit_that_another_thread_is_in_charge_of_is_left_alone():
    entered, changed = threading.Event(), threading.Event()

    def work(block, scratch):
        entered.set()
        assert changed.wait(WAIT)

    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(1) as pool:
        call = pool.submit(threads.run_blocks, work, range(1), 1, 1)
        assert entered.wait(WAIT)
        with threadpool_limits(1, user_api="blas"):
            changed.set()
            call.result(WAIT)
            assert blas_threads() == {1}
        assert blas_threads() == {2}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_bits_do_not_depend_on_the_cores_that_the_process_may_use():
    script = """if True:
        import os, sys, zlib
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        import numpy as np, gpuconv
        x = np.random.default_rng(0).random((8, 16, 50, 50), np.float32)
        weight = gpuconv.conv_grad_weight(x, x, (16, 16, 3, 3), padding=1, device="cpu")
        print(zlib.crc32(weight), zlib.crc32(gpuconv.conv2d(x, weight, device="cpu")))
    """
    one, two = (subprocess.check_output([sys.executable, "-c", script, n]) for n in "12")
    assert one == two


def test_a_call_leaves_other_threads_able_to_set_the_limit():
    def limited():
        with threadpool_limits(2, user_api="blas"):
            return blas_threads()

    threads.run_blocks(lambda *_: None, range(1), 1, 1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(limited).result(WAIT) == {2}


def test_concurrent_calls_give_the_same_bits():
    def step(seed):
        x, weight = layer(seed % 3)
        y = gpuconv.conv2d(x, weight, padding=1, device="cpu")
        gradient = gpuconv.conv_grad_weight(y, x, weight.shape, padding=1, device="cpu")
        return gradient.tobytes() + gpuconv.max_pool2d(y, 3, device="cpu").tobytes()

    expected = [step(seed) for seed in range(3)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(step, range(24))) == expected * 8


def in_child(expected):
    assert blas_threads() == {3}
    together = threading.Barrier(2, timeout=WAIT)
    threads.run_blocks(lambda *_: together.wait(), range(2), 2, 1)
    assert np.array_equal(gpuconv.conv2d(*layer(), device="cpu"), expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_child_forked_during_a_call_has_its_own_helpers_and_limit():
    expected = gpuconv.conv2d(*layer(), device="cpu")
    child = multiprocessing.get_context("fork").Process(target=in_child, args=(expected,))
    inside, forked = threading.Event(), threading.Event()

    def hold(block, scratch):
        inside.set()
        forked.wait(WAIT)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(threads.run_blocks, hold, range(2), 2, 1)
        assert inside.wait(WAIT)
        child.start()
        forked.set()
    child.join(WAIT)
    child.kill()
    assert child.exitcode == 0
