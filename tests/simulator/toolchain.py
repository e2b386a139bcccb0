"""Builds the engine and the kernels with g++, into a cache that processes can share."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from gpuconv._cuda.runtime.compiler import CompileError, Kernel

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "simulator"

_COMMON = [
    *("-std=c++20", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-exceptions"),
    *("-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),
]
_ENGINE_OPTIONS = [
    *_COMMON,
    *("-O2", "-Wall", "-fno-semantic-interposition"),
    "-U_FORTIFY_SOURCE",  # Its longjmp refuses to leave a fiber's stack.
]
_KERNEL_OPTIONS = [
    *_COMMON,
    *("-nostdinc", "-nostdlib", "-fno-plt", "-fno-asynchronous-unwind-tables"),
    *("-gdwarf-4", "-g1"),  # With DWARF 5, addr2line gets the names of some files wrong.
    # A hook before each access. -O0 misses some; more optimisation splits vector loads, and
    # deletes the very accesses that are at fault.
    *("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"),
    *("-Og", "-fno-tree-dce", "-fno-tree-fre", "-fno-tree-sink"),
    # The hooks do not see arrays in registers: their indices trap, and they start as garbage.
    *("-fsanitize=bounds-strict", "-fsanitize-undefined-trap-on-error"),
    *("-ftrivial-auto-var-init=pattern", "-fstack-clash-protection", "-Werror=return-type"),
]
# engine/counting.h needs a trace of basic blocks that lie in source order.
_COUNTING_OPTIONS = ["-fsanitize-coverage=trace-pc", "-fno-reorder-blocks"]


@cache
def _sources(folder: str) -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted((HERE / folder).iterdir())}


@cache
def _compiler_version() -> str:
    return subprocess.check_output(["g++", "-dumpfullversion", "-dumpmachine"], text=True)


def _build(name: str, files: dict[str, str], main: str, options: list[str]) -> Path:
    key = hashlib.sha256(repr((files, options, _compiler_version())).encode()).hexdigest()
    library = CACHE / f"{name}-{key[:24]}.so"
    if library.exists():
        return library
    CACHE.mkdir(parents=True, exist_ok=True)
    # The lock only saves work. Renaming is what keeps a half-written library out of sight.
    lock_path = library.with_suffix(".lock")
    with lock_path.open("w") as lock, tempfile.TemporaryDirectory(dir=CACHE) as folder:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not library.exists():
                _compile(Path(folder), files, main, options).replace(library)
        finally:
            lock_path.unlink(missing_ok=True)
    return library


def _compile(folder: Path, files: dict[str, str], main: str, options: list[str]) -> Path:
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    command = ["g++", *options, main, "-o", "library.so"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError(f"g++ failed:\n{result.stderr}")
    return folder / "library.so"


def build_engine() -> Path:
    files = {f"engine/{name}": text for name, text in _sources("engine").items()}
    files["device/instructions.h"] = _sources("device")["instructions.h"]
    return _build("engine", files, "engine/engine.cpp", _ENGINE_OPTIONS)


def build_kernel(kernel: Kernel, files: dict[str, str], counting: bool) -> Path:
    """A library of `files`, which are the kernel's own or a mutation of them."""
    parts = "builtins.h", f"{kernel.name}.cu", "entry.h"
    main = "".join(f'#include "{part}"\n' for part in parts)
    options = [
        *_KERNEL_OPTIONS,
        *(_COUNTING_OPTIONS if counting else []),
        f"-DSIMULATOR_KERNEL={kernel.entry}",
        f"-D__CUDA_ARCH__={kernel.target.removeprefix('sm_').removesuffix('a')}0",
        *(["-D__CUDA_ARCH_FEAT_SM90_ALL"] if kernel.target == "sm_90a" else []),
    ]
    try:
        files = {**files, **_sources("device"), "main.cpp": main}
        return _build(kernel.name, files, "main.cpp", options)
    except CompileError as error:
        error.add_note(f"{kernel.name}.cu for {kernel.target}, with {dict(kernel.constants)}")
        raise


def source_lines(library: Path, offsets: Iterable[int]) -> list[tuple[str, ...]]:
    """For each offset into a library, the `file:line` of every call from the kernel inward."""
    addresses = "".join(f"{offset:#x}\n" for offset in offsets)
    command = ["addr2line", "--addresses", "--inlines", "--basenames", "-e", os.fspath(library)]
    chains: list[list[str]] = []
    for line in subprocess.check_output(command, input=addresses, text=True).splitlines():
        if line.startswith("0x"):
            chains.append([])
        elif line.partition(":")[0] not in _sources("device"):
            chains[-1].insert(0, line.split()[0])
    return [tuple(chain) for chain in chains]
