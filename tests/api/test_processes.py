"""Importing, threads, forks and Ctrl-C."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuconv._api import dispatch
from tests.support.case import whole_numbers
from tests.support.checking import Expected
from tests.support.matrix import select
from tests.support.processes import run_python


def test_importing_loads_numpy_and_little_else():
    run_python("""
        import sys, threading, numpy
        before = set(sys.modules)
        import gpuconv
        added = set(sys.modules) - before
        packages = {name.partition(".")[0] for name in added} - sys.stdlib_module_names
        assert packages <= {"gpuconv", "numpy"}, packages
        assert not added & {"numpy.fft", "numpy.random", "numpy.testing", "asyncio"}, added
        assert threading.active_count() == 1

        gpuconv.conv1d([1.0, 2.0], [1.0])
        assert not {"cupy", "cuda"} & set(sys.modules), "a tiny call looked for a GPU"
    """)


def test_eight_threads_at_once(device, xp):
    """They meet the same first calls together, each with data of its own."""
    cases = select("conv-dense", "conv_grad_weight-depthwise_planes", "max_pool-overlapping")
    start = threading.Barrier(8)
    dispatch.forget()

    def work(seed):
        trials = [(case, case.operands(whole_numbers, seed)) for case in cases]
        start.wait()
        return [
            (case, operands, case.run(operands, hold=xp.asarray, device=device))
            for case, operands in trials * (10 if device == "cpu" else 1)
        ]

    with ThreadPoolExecutor(8) as pool:
        for outcomes in pool.map(work, range(8)):
            for case, operands, results in outcomes:
                Expected(case, operands, exact=True).check(results)


FORK = """
    import os, sys, traceback, warnings, numpy as np, pytest, gpuconv as gc
    from tests.support.devices import using

    x, w = np.ones((4, 128, 32, 32), np.float32), np.ones((128, 128, 3, 3), np.float32)
    with using(os.environ["PLACE"]) as device:
        gc.conv(x, w, device="cpu")
        gc.max_pool2d(x[0, 0], 2, device=device)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            assert gc.max_pool2d(x[0, 0], 2, device=device).all()
            sys.exit()
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for padding in (0, 1):
                    choice = "auto" if device == "cuda" else "cpu"
                    assert gc.conv(x, w, padding=padding, device=choice).max() == 128 * 9
            assert ["forked" in str(c.message) for c in caught] == [True] * (device == "cuda")
            if device == "cuda":
                with pytest.raises(gc.NoGpuError, match="forked.*spawn"):
                    gc.max_pool2d(x[0, 0], 2, device=device)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
"""


@pytest.mark.parametrize(
    "place", ["numpy", "simulator", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_fork_after_use(place):
    run_python(FORK, PLACE=place)


@pytest.mark.parametrize("precision", ["full", "reproducible"])
@pytest.mark.parametrize("call", ["conv(x, w", "conv_grad_weight(x, x, w.shape"])
def test_ctrl_c_ends_a_long_call(call, precision):
    """The call would take hours. The next one must find the library in order."""
    run_python(f"""
        import faulthandler, os, signal, threading, numpy as np, pytest, gpuconv as gc

        faulthandler.dump_traceback_later(15, exit=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.broadcast_to(np.float32(1), (100, 16, 1000, 1000))
        w = np.ones((16, 16, 99, 99), np.float32)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            gc.{call}, padding="same", precision="{precision}", device="cpu")
        assert (gc.conv(x[0, :, :200, :200], w[..., :3, :3], device="cpu") == 16 * 9).all()
    """)
