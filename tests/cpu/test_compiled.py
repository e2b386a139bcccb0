"""The loops that Numba compiles, and life without it. The test matrix checks their results."""

import os
import platform
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import gpuconv
from gpuconv._cpu.algorithms.compiled import jit

needs_numba = pytest.mark.skipif(find_spec("numba") is None, reason="needs the cpu extra")

FILTER = """
import sys
import numpy as np
import gpuconv

def blur(size):
    call = np.ones((size, size), "f4"), np.ones((3, 3), "f4")
    assert (gpuconv.conv2d(*call, device="cpu") == 9).all()
    return gpuconv.explain(gpuconv.conv2d, *call, device="cpu").algorithm
"""


def run(script, before="", **environment):
    command = [sys.executable, "-c", f"{before}\n{FILTER}\n{script}"]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_small_calls_do_not_import_numba():
    run('assert blur(256) != "compiled" and "numba" not in sys.modules')


def test_numba_may_be_absent():
    done = run('assert blur(1000) != "compiled"', before='import sys; sys.modules["numba"] = None')
    assert not done.stderr


def test_numba_may_be_broken(tmp_path):
    (tmp_path / "numba.py").write_text("raise OSError('no LLVM')")
    script = 'blur(1000); assert blur(1001) != "compiled"'
    done = run(script, before=f"import sys; sys.path.insert(0, {str(tmp_path)!r})")
    assert done.stderr.count("no LLVM") == 1


@needs_numba
@pytest.mark.slow
def test_compiled_code_is_kept_on_disk_and_may_be_damaged(tmp_path):
    def log():
        done = run('assert blur(1000) == "compiled"', NUMBA_CACHE_DIR=tmp_path, NUMBA_DEBUG_CACHE=1)
        assert not done.stderr
        return done.stdout

    assert "data saved" in log()
    assert "data loaded" in log()
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"damaged")
    assert "data loaded" not in log()


@needs_numba
@pytest.mark.slow
def test_no_folder_need_be_writable():
    script = """
import tempfile
def refuse(*args, **options):
    raise PermissionError
tempfile.TemporaryFile = refuse  # With which Numba tries each folder.
assert blur(1000) == "compiled"
"""
    done = run(script, NUMBA_DEBUG_CACHE=1)
    assert not done.stdout and not done.stderr


@needs_numba
@pytest.mark.slow
def test_bounds_checks_cover_the_vectors(tmp_path):
    script = """
import pytest
from gpuconv._cpu.algorithms.compiled import schedules
plan = schedules.schedule
schedules.schedule = lambda *args: plan(*args)._replace(scratch_cells=100)
with pytest.raises(IndexError):
    gpuconv.conv2d(np.ones((9, 9)), np.ones((3, 3)), padding=9, algorithm="compiled")
"""
    run(script, NUMBA_BOUNDSCHECK=1, NUMBA_CACHE_DIR=tmp_path)


@needs_numba
@pytest.mark.parametrize("channels_last", [False, True])
def test_views_give_the_reproducible_bits(channels_last):
    """Unpadded blocks are read, and results written, in the caller's own memory."""
    rng = np.random.default_rng(0)
    memory, weight = (
        rng.random((3, 21, 141, 150), np.float32),
        rng.random((19, 1, 3, 3), np.float32),
    )
    if channels_last:
        memory = np.moveaxis(np.moveaxis(memory, 1, -1).copy(), -1, 1)
    memory[:, :, :, -3:] = memory[:, 0] = np.nan
    options = {"groups": 19, "precision": "reproducible", "device": "cpu"}
    for x in (memory[:, 1:20, ::2, :-3], memory[::-1, 2:, 5:, 1:-3]):
        expected = gpuconv.conv2d(x, weight, algorithm="direct", **options)
        around = np.full_like(memory, -1)
        out = around[:, 1:20, 1 : 1 + expected.shape[2], 2 : 2 + expected.shape[3]]
        gpuconv.conv2d(x, weight, algorithm="compiled", out=out, **options)
        assert out.tobytes() == expected.tobytes()
        assert (around == -1).sum() == around.size - out.size
    assert jit.available()


@needs_numba
@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names a processor")
def test_narrower_registers_give_the_same_bits():
    script = """
from gpuconv._cpu.algorithms.compiled import jit
rng = np.random.default_rng(0)
x = rng.random((2, 37, 41, 36), np.float32)
calls = [
    (gpuconv.conv2d, rng.random((36, 1, 3, 3), np.float32), None, 1, 1, 1, 36),
    (gpuconv.conv_transpose2d, rng.random((36, 3, 3, 3), np.float32), None, 2, 1, 0, 12),
    (gpuconv.avg_pool2d, 3, 2, 1),
]
for function, *arguments in calls:
    options = {"channels_last": True, "precision": "reproducible", "device": "cpu"}
    ours, right = (function(x, *arguments, algorithm=a, **options) for a in ("compiled", "direct"))
    assert ours.tobytes() == right.tobytes()
assert jit.lanes(x.dtype) == 8
"""
    run(script, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+avx,+avx2,+fma")
