"""The helper threads, and the limit on BLAS that the whole process shares."""

import multiprocessing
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
    return {library.get_num_threads() for library in blas.libraries(per_thread=False)}


@pytest.fixture(autouse=True)
def three_blas_threads():
    if not blas.libraries(per_thread=False):
        pytest.skip("this BLAS has no process-wide thread limit")
    with threadpool_limits(3, user_api="blas"):
        yield
        assert blas_threads() == {3}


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


def test_the_limit_lasts_until_the_last_overlapping_call_ends():
    entered, first_done = threading.Event(), threading.Event()

    def slow(block, scratch):
        entered.set()
        assert first_done.wait(WAIT)
        assert blas_threads() == {1}

    with ThreadPoolExecutor(1) as pool:
        calls = []

        def quick(block, scratch):
            calls.append(pool.submit(threads.run_blocks, slow, range(1), 1, 1))
            assert entered.wait(WAIT)

        threads.run_blocks(quick, range(1), 1, 1)
        first_done.set()
        calls[0].result(WAIT)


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
