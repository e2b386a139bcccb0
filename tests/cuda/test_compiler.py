"""NVRTC builds the matrix's kernels without a warning, and the cache of cubins holds up."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpuconv._cuda.model import REFERENCE_CARDS
from gpuconv._cuda.runtime import compiler, structs
from tests.simulator.gpu import SourceKernel
from tests.support.matrix import BY_NAME, CASES, select
from tests.support.picks import LARGE_BATCH
from tests.support.processes import finish, run_python, start_python

PARTS = 16
QUICK = [case for case in CASES if case.quick]
_COMPLAINT = re.compile(r"warning|error|remark|\bC7\d{3}\b|Performance Loss", re.IGNORECASE)


def _kernels(cases, card, times=1):
    """The distinct kernels that any algorithm launches for these cases."""
    programs = (program for case in cases for program in case.programs(card, times).values())
    return list(dict.fromkeys(step.kernel for program in programs for step in program.launches))


def _check_compiles(kernels):
    assert kernels
    for kernel in kernels:
        cubin, log = compiler.compile_kernel(kernel)
        assert cubin.startswith(b"\x7fELF") and f"'{kernel.target}'" in log
        assert not _COMPLAINT.search(log), f"{kernel}\n{log}"


@pytest.mark.slow
def test_some_test_compiles_every_source():
    """A kernel that no case of the matrix reaches must be named by a test file that calls NVRTC."""
    texts = [path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py")]
    compiling = "".join(text for text in texts if re.search("compile_kernel|_check_compiles", text))
    reached = {kernel.name for kernel in _kernels(QUICK, REFERENCE_CARDS["sm_90"])}
    others = {path.stem for path in compiler.SOURCES.glob("*.cu")} - reached
    assert not [name for name in others if not re.search(rf"\b{name}\b", compiling)]


@pytest.mark.parametrize("arch", REFERENCE_CARDS)
def test_each_file_and_each_core_compiles(arch):
    cases = select(
        *("conv-dense_float16", "conv_grad_input-filter_reflect", "max_pool-overlapping"),
        "conv_grad_weight-depthwise_planes",
    )
    kernels = _kernels(cases[::-1], REFERENCE_CARDS[arch])
    chosen = {(kernel.name, dict(kernel.constants).get("CORE")): kernel for kernel in kernels}
    _check_compiles(chosen.values())


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_the_kernels_of_the_matrix_compile(part):
    """Architectures and tile sizes take turns: all of them for every case would take an hour."""
    card = list(REFERENCE_CARDS.values())[part % 4]
    _check_compiles(_kernels(CASES[part::PARTS], card, LARGE_BATCH if part // 4 % 2 else 1))


def _kernel(body="", **constants):
    source = f'#include "config.cuh"\nextern "C" __global__ void test_kernel(int* a) {{{body}}}'
    return SourceKernel("test", tuple(constants.items()), "sm_80", source=source)


def test_a_warning_would_be_noticed():
    with pytest.raises(AssertionError, match="never referenced"):
        _check_compiles([_kernel("int unused;")])


@pytest.mark.parametrize(
    "fields",
    ["Index x; Index y; Index at[2];", "Index y[2]; Index x; Index at;", "Index y, z, at[2];"],
)
def test_parameters_that_are_swapped_resized_or_renamed_do_not_compile(fields):
    check = structs.layout_check({"inner": {"y": 1, "x": 2, "at": (3, 4)}})

    def kernel(fields):
        body = f"struct In {{ {fields} }}; struct P {{ In inner; }}; static_assert(MATCHES(P{{}}));"
        return _kernel(body, Index=np.dtype(np.int32), MATCHES=check)

    compiler.compile_kernel(kernel("Index y, x, at[2];"))
    with pytest.raises(compiler.CompileError):
        compiler.compile_kernel(kernel(fields))


def test_an_error_carries_the_log():
    with pytest.raises(compiler.CompileError, match='"missing" is undefined'):
        compiler.compile_kernel(_kernel("*a = missing;"))


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCONV_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_cubin_is_built_once(cache_folder, monkeypatch):
    path = compiler.build(_kernel())
    monkeypatch.delattr(compiler, "compile_kernel")
    assert compiler.build(_kernel()) == path and path.is_relative_to(cache_folder)


def test_whatever_changes_a_cubin_changes_its_place(cache_folder, monkeypatch):
    kernel = BY_NAME["conv-dense"].programs(REFERENCE_CARDS["sm_80"])["direct"].launches[0].kernel
    variants = [
        kernel,
        replace(kernel, target="sm_90"),
        replace(kernel, contract=not kernel.contract),
        replace(kernel, constants=(*kernel.constants, ("EXTRA", 1))),
    ]
    folders = [compiler.build(variant).parent for variant in variants]
    monkeypatch.setattr(compiler, "version", lambda: (99, 0))
    folders.append(compiler.build(kernel).parent)
    edited = shutil.copytree(compiler.SOURCES, cache_folder / "edited")
    with (edited / "window.cuh").open("a") as header:
        header.write("// An edit.\n")
    monkeypatch.setattr(compiler, "SOURCES", edited)
    folders.append(compiler.build(kernel).parent)
    assert len(set(folders)) == len(folders)


@pytest.mark.parametrize("kept", [0, 100])
def test_a_truncated_cubin_is_rebuilt(cache_folder, kept):
    path = compiler.build(_kernel())
    whole = path.read_bytes()
    path.write_bytes(whole[:kept])
    assert compiler.build(_kernel()).read_bytes() == whole


BUILD = """
    from gpuconv._cuda.runtime import compiler
    from tests.simulator.gpu import SourceKernel

    source = '#include "config.cuh"\\nextern "C" __global__ void test_kernel(int* a) { *a = N; }'
    for number in range(10):
        kernel = SourceKernel("test", (("N", number),), "sm_80", source=source)
        path = compiler.build(kernel)
        assert path.read_bytes() == compiler.compile_kernel(kernel)[0]
        print(path)
"""


def test_two_processes_fill_the_cache_together(cache_folder):
    first, second = map(finish, [start_python(BUILD), start_python(BUILD)])
    assert first == second
    assert {str(path) for path in cache_folder.glob("*/*")} == set(first.splitlines())


def test_a_home_that_cannot_be_written(tmp_path):
    """A file stands in the folder's way, since permissions would not stop root."""
    (tmp_path / ".cache").touch()
    paths = run_python(BUILD, HOME=tmp_path, XDG_CACHE_HOME="", GPUCONV_CACHE_DIR="").splitlines()
    assert len(paths) == 10 and not any(Path(path).exists() for path in paths)
