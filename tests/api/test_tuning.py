"""``algorithm="tune"``, under a clock that the tests set."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuconv as gc
from gpuconv._api import dispatch
from gpuconv._core import disk
from gpuconv._core.algorithm import Algorithm
from gpuconv._cpu import algorithms as cpu
from gpuconv._cuda import algorithms
from gpuconv._plan import planner, tuning
from tests.simulator import replacing, simulated_gpu
from tests.support.case import on_host, real_numbers, whole_numbers
from tests.support.checking import assert_same_bits, check_case
from tests.support.devices import GPU, NUMPY, SLOW_SIMULATOR, on
from tests.support.matrix import BY_NAME, select
from tests.support.processes import finish, run_python, start_python

X, WEIGHT = (
    np.random.default_rng(0).integers(-3, 4, s).astype("f4") for s in ((2, 4, 40, 44), (4, 4, 3, 3))
)


class Clock:
    """Every configuration takes a second, but for those whose names start with `fastest`."""

    def __init__(self):
        self.timed, self.fastest = [], ()

    def __call__(self, rig, configuration, run):
        self.timed.append(configuration.name)
        return 0.5 if configuration.name.startswith(self.fastest) else 1.0


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "measure", clock := Clock())
    dispatch.forget()
    yield clock
    dispatch.forget()


@pytest.fixture
def gpu(clock, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "MOST_TIMED", 4)
    with simulated_gpu() as gpu:
        monkeypatch.setenv("GPUCONV_CACHE_DIR", str(tmp_path))
        yield gpu
        monkeypatch.undo()


def tuned(x=X, weight=WEIGHT, **options):
    return gc.conv(x, weight, algorithm="tune", **options)


def plan(x=X, weight=WEIGHT, algorithm="tune"):
    return gc.explain(gc.conv, x, weight, algorithm=algorithm, device="cpu")


def forget_outcomes():
    for path in (disk.cache_root() / "tuned").iterdir():
        path.unlink()
    dispatch.forget()


def test_whichever_configuration_is_fastest_wins(clock):
    expected = gc.conv(X, WEIGHT, algorithm="direct")
    assert "until it has been timed" in plan().reason and not clock.timed
    tuned(device="cpu")
    entrants = clock.timed.copy()
    assert len(entrants) > 2
    for name in entrants:
        forget_outcomes()
        clock.fastest = name
        assert_array_equal(tuned(device="cpu"), expected)
        assert plan().configuration.startswith(name) and "fastest when timed" in plan().reason


def test_auto_never_reads_timings_and_the_variable_changes_its_meaning(clock, monkeypatch):
    modelled = plan(algorithm="auto").configuration
    clock.fastest = "banded" if modelled.startswith("im2col") else "im2col"
    gc.conv(X, WEIGHT, device="cpu")
    assert not clock.timed
    monkeypatch.setenv("GPUCONV_ALGORITHM", "tune")
    gc.conv(X, WEIGHT, device="cpu")
    assert plan(algorithm="auto").algorithm == clock.fastest
    assert plan(algorithm="direct").algorithm == "direct"
    monkeypatch.delenv("GPUCONV_ALGORITHM")
    assert plan(algorithm="auto").configuration == modelled
    monkeypatch.setenv("GPUCONV_ALGORITHM", "fastest")
    with pytest.raises(ValueError, match=r"GPUCONV_ALGORITHM='fastest'.*'tune'"):
        gc.conv(X, WEIGHT)


def test_an_outcome_serves_similar_sizes_but_not_others(clock):
    tuned(device="cpu")
    clock.timed.clear()
    tuned(X[..., :37, :36], device="cpu")
    assert not clock.timed
    tuned(X[..., :12, :12], device="cpu")
    assert clock.timed


@pytest.mark.parametrize("fault", ["one wrong cell", "one cell unwritten"])
def test_a_fast_wrong_configuration_loses_with_a_warning(clock, monkeypatch, fault):
    honest = cpu._CONVOLUTION["im2col"]

    def build(problem, variant):
        def run(operands):
            before = operands.y.flat[-1]
            honest.build(problem, variant)(operands)
            operands.y.flat[-1] = operands.y.flat[-1] + 1 if "wrong" in fault else before

        return run

    monkeypatch.setitem(cpu._CONVOLUTION, "im2col", Algorithm(honest.offers, build))
    clock.fastest = "im2col"
    with pytest.warns(RuntimeWarning, match="'im2col:.*does not match 'direct'"):
        assert_array_equal(tuned(device="cpu"), gc.conv(X, WEIGHT, algorithm="direct"))
    assert plan().algorithm != "im2col"


CHILD = """
    import numpy as np, gpuconv as gc
    from gpuconv._plan import tuning
    timed = []
    tuning.measure = lambda rig, one, run: timed.append(one) or float(one.algorithm != "banded")
    x, weight = np.ones((2, 4, 40, 44), "f4"), np.ones((4, 4, 3, 3), "f4")
    assert (gc.conv(x, weight, device="cpu") == 36).all()
    print(bool(timed), gc.explain(gc.conv, x, weight, device="cpu").algorithm)
"""


def test_processes_share_one_cache_and_a_later_one_times_nothing(tmp_path):
    environment = {"GPUCONV_CACHE_DIR": tmp_path, "GPUCONV_ALGORITHM": "tune"}
    together = [start_python(CHILD, **environment) for _ in range(3)]
    outputs = [finish(child).split() for child in together]
    assert {name for _, name in outputs} == {"banded"} and ["True", "banded"] in outputs
    assert run_python(CHILD, **environment).split() == ["False", "banded"]


@pytest.mark.parametrize("damage", ["empty", "cut", "noise", "renamed", "a folder"])
def test_a_damaged_outcome_is_timed_again(clock, damage):
    clock.fastest = "banded"
    expected = tuned(device="cpu")
    (path,) = (disk.cache_root() / "tuned").iterdir()
    text = path.read_bytes()
    path.unlink()
    if damage == "a folder":
        path.mkdir()
    else:
        spoilt = {
            "cut": text[:-5],
            "noise": b"\xff\0" * 9,
            "renamed": text.replace(b"banded", b"direct"),
        }
        path.write_bytes(spoilt.get(damage, b""))
    dispatch.forget()
    clock.timed.clear()
    assert_array_equal(tuned(device="cpu"), expected)
    assert clock.timed and plan().algorithm == "banded"
    for path, _ in disk.read("tuned", "*"):  # Some went to the process's temporary cache.
        path.unlink()


def test_a_large_host_array_is_tuned_on_a_sample(clock, monkeypatch):
    monkeypatch.setattr(planner, "_CPU_SAMPLE_BYTES", 20_000)
    clock.fastest = "banded"
    assert_array_equal(tuned(device="cpu"), gc.conv(X, WEIGHT, algorithm="direct"))
    assert plan().algorithm == "banded"
    assert 5_000 < tuning.sample(plan().problem, 20_000).nbytes <= 20_000


@on(NUMPY, SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize(
    "case",
    select("conv-complex64", "conv_grad_input-filter_reflect", "conv-filter_fast", "overlapping"),
    ids=str,
)
def test_the_real_clock_finds_a_right_configuration(device, xp, case, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "MOST_TIMED", 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUCONV_CACHE_DIR", str(tmp_path))
        assert check_case(case, device, pick=lambda *_: ["tune"], hold=xp.asarray)
        plan = case.explain(case.operands(whole_numbers), device=device, algorithm="tune")
        assert bool(disk.read("tuned", "*")) == (len(plan.choices) > 1)  # One needs no race.


def test_reproducible_bits_do_not_depend_on_the_winner(gpu, clock):
    case = BY_NAME["conv-depthwise_reproducible"]
    operands = case.operands(real_numbers)
    for fastest in ("direct", "tile"):
        clock.fastest = fastest
        found = case.run(operands, hold=gpu.cupy.asarray, algorithm="tune")
        assert_same_bits(found, case.run(operands, device="cpu"))
        forget_outcomes()


class TestOnTheGpu:
    CASE = BY_NAME["conv-dense_float16"]
    OPERANDS = CASE.operands(whole_numbers)

    def run(self, gpu, **common):
        (result,) = self.CASE.run(self.OPERANDS, hold=gpu.cupy.asarray, algorithm="tune", **common)
        assert_array_equal(result, self.CASE.reference(self.OPERANDS)[0])
        return self.CASE.explain(self.OPERANDS, hold=gpu.cupy.asarray, algorithm="tune").algorithm

    def test_wgmma_competes_and_the_callers_arrays_are_left_alone(self, gpu, clock, monkeypatch):
        function, arguments, keywords = self.CASE.call(self.OPERANDS, gpu.cupy.asarray)
        out = gpu.cupy.zeros(gc.explain(function, *arguments, **keywords).shape, np.float16)
        before = [on_host(array) for array in (*arguments, out)]

        def measure(rig, configuration, run):
            run()
            for array, values in zip((*arguments, out), before, strict=True):
                assert_array_equal(array.get(), values)
            return float(configuration.algorithm != "wgmma")

        monkeypatch.setattr(tuning, "measure", measure)
        rivals = {name: algorithms.ALGORITHMS[name] for name in ("direct", "mma", "wgmma")}
        monkeypatch.setattr(algorithms, "ALGORITHMS", rivals)
        function(*arguments, **keywords, out=out, algorithm="tune")
        assert self.run(gpu) == "wgmma"

    def test_nothing_is_timed_in_a_capture_and_a_new_driver_times_again(
        self, gpu, clock, monkeypatch
    ):
        function, arguments, keywords = self.CASE.call(self.OPERANDS, gpu.cupy.asarray)
        with gpu.cupy.cuda.Stream() as stream:
            stream.begin_capture()
            function(*arguments, **keywords, algorithm="tune")
            stream.end_capture()
        assert not clock.timed
        for driver, timed in ((13000, True), (13000, False), (13010, True)):
            monkeypatch.setattr(gpu.cupy.cuda.runtime, "driverGetVersion", lambda d=driver: d)
            dispatch.forget()
            clock.timed.clear()
            self.run(gpu)
            assert bool(clock.timed) == timed


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_at_this_shape_loses(clock):
    """The self-check has no bias, so only tuning's own check can find this."""
    case = BY_NAME["conv-dense_float16"].but(bias=True)
    operands = case.operands(whole_numbers)
    in_hopper_kernels = (
        "#ifdef __CUDA_ARCH_FEAT_SM90_ALL\nif (bias) return 1;\n#endif\nreturn bias ?"
    )
    clock.fastest = "wgmma"
    mutation = replacing("epilogue.cuh", "return bias ?", "\n" + in_hopper_kernels)
    with (
        simulated_gpu(mutate=mutation),
        pytest.warns(RuntimeWarning, match="'wgmma:.*does not match"),
    ):
        (result,) = case.run(operands, device="cuda", algorithm="tune")
    assert_array_equal(result, case.reference(operands)[0])
