"""Tensor cores must match `direct` on a device, once, before they are used there."""

import pytest
from numpy.testing import assert_array_equal

from gpuconv._api import dispatch
from gpuconv._core import disk
from gpuconv._cuda import algorithms
from tests.simulator import replacing, simulated_gpu
from tests.support.case import whole_numbers
from tests.support.matrix import BY_NAME

CASE = BY_NAME["conv-dense_float16"]
OPERANDS = CASE.operands(whole_numbers)
EXPECTED = CASE.reference(OPERANDS)[0].transpose(0, 2, 3, 1)
SWAPPED_LANES = replacing("gemm_sums.cuh", "[r % 2 * 2 + c % 2]", "[r % 2 + c % 2 * 2]")
"""As if `mma` laid out its sums otherwise than the kernel believes."""


@pytest.fixture(autouse=True)
def only_mma_and_direct(monkeypatch):
    """With no other rival, `mma` is the choice even for so small a layer."""
    monkeypatch.setattr(
        algorithms, "ALGORITHMS", {n: algorithms.ALGORITHMS[n] for n in ("direct", "mma")}
    )


def fresh_gpu(mutate=dict):
    """With any mutation, even one that changes nothing, no outcome is remembered yet."""
    return simulated_gpu(mutate=mutate)


def prepared(gpu):
    function, arguments, keywords = CASE.call(OPERANDS, gpu.cupy.asarray)
    return lambda **more: function(*arguments, **keywords, **more)


def launched(gpu):
    """The kernels and cores that ran since the last look."""
    names = {dict(step.kernel.constants).get("CORE", step.kernel.name) for step in gpu.launches}
    gpu.launches.clear()
    return names


def test_a_pass_is_found_once_and_remembered_by_later_processes():
    with fresh_gpu() as gpu:
        call = prepared(gpu)
        assert_array_equal(call().get(), EXPECTED)
        assert launched(gpu) >= {"direct", "Core::mma"}
        dispatch.forget()
        waits = gpu.synchronisations
        call()
        assert gpu.synchronisations == waits
        assert launched(gpu) & {"direct", "Core::mma"} == {"Core::mma"}


def test_a_new_driver_or_a_damaged_outcome_means_a_new_check(monkeypatch):
    with fresh_gpu() as gpu:
        call = prepared(gpu)
        call()
        (outcome,) = disk.cache_root().glob("*/check-*")
        for change in (
            lambda: outcome.write_bytes(b"pa"),
            lambda: monkeypatch.setattr(gpu.cupy.cuda.runtime, "driverGetVersion", lambda: 13010),
        ):
            launched(gpu)
            change()
            dispatch.forget()
            call()
            assert "direct" in launched(gpu)


def test_a_failure_warns_once_and_the_core_is_left_out():
    with fresh_gpu(SWAPPED_LANES) as gpu:
        call = prepared(gpu)
        for checked_before in (False, True):
            dispatch.forget()
            with pytest.warns(RuntimeWarning, match="'mma'.*does not match 'direct'") as caught:
                results = [call(), call(algorithm="auto"), call()]
            assert len(caught) == 1
            for result in results:
                assert_array_equal(result.get(), EXPECTED)
            assert ("Core::mma" in launched(gpu)) != checked_before
        assert "mma" not in CASE.explain(OPERANDS, device="cuda").candidates
        with pytest.raises(ValueError, match="algorithm='mma' cannot run"):
            call(algorithm="mma")


def test_explain_runs_no_check():
    with fresh_gpu() as gpu:
        assert CASE.explain(OPERANDS, device="cuda").algorithm == "mma"
        assert not gpu.launches


def test_no_check_during_capture_and_no_unchecked_core_either():
    with fresh_gpu() as gpu, gpu.cupy.cuda.Stream() as stream:
        call = prepared(gpu)
        stream.begin_capture()
        result = call()
        with pytest.raises(ValueError, match="algorithm='mma'") as raised:
            call(algorithm="mma")
        assert "graph capture" in "".join(raised.value.__notes__)
        stream.end_capture().launch()
        assert_array_equal(result.get(), EXPECTED)
        assert "Core::mma" not in launched(gpu)
        call()
        assert launched(gpu) >= {"direct", "Core::mma"}
