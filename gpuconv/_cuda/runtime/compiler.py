"""CUDA sources to cubins, through NVRTC and a cache on disk. Needs no GPU and no driver.

CuPy's own compile step is not used: it flushes subnormals, never targets sm_90a, and leaves
headers out of its cache key.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gpuconv._core import disk
from gpuconv._core.disk import digest

_PACKAGE = Path(__file__).parents[2]
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCES = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


class CompileError(RuntimeError):
    """NVRTC refused a kernel."""


@dataclass(frozen=True)
class Kernel:
    """One specialisation of ``kernels/{name}.cu``, whose entry point is ``{name}_kernel``."""

    name: str
    constants: tuple[tuple[str, Any], ...]
    """What the source finds in ``config.cuh``, THREADS and SHARED_BYTES among them."""
    target: str
    contract: bool = True
    """Whether a product and a sum may fuse into one rounding."""

    def __getitem__(self, name: str) -> Any:
        return dict(self.constants)[name]

    @property
    def entry(self) -> str:
        return f"{self.name}_kernel"

    def files(self) -> dict[str, str]:
        """The source and every header that it may include, by name."""
        config = "\n".join(_declaration(*constant) for constant in self.constants)
        return {
            f"{self.name}.cu": _read(SOURCES / f"{self.name}.cu"),
            "config.cuh": f'#pragma once\n#include "types.cuh"\n{config}\n',
            **{path.name: _read(path) for path in sorted(SOURCES.glob("*.cuh"))},
        }


def _declaration(name: str, value: Any) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {value.name}_t;"
    return f"constexpr auto {name} = {literal(value)};"


def literal(value: Any) -> str:
    """Named tuples become the structs of ``types.cuh``, and strings its enumerators."""
    if hasattr(value, "_asdict"):
        fields = (f".{name} = {literal(field)}" for name, field in value._asdict().items())
        return f"{type(value).__name__}{{{', '.join(fields)}}}"
    return str(value).lower() if isinstance(value, bool) else str(value)


@cache
def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _nvrtc(function: str, *args: Any) -> Any:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, f"nvrtc{function}")(*args)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"nvrtc{function} failed with {status.name}")
    return results[0] if len(results) == 1 else tuple(results)


def version() -> tuple[int, int]:
    major, minor = _nvrtc("Version")
    return major, minor


def architectures() -> list[int]:
    """The compute capabilities that this NVRTC can target, as in 90 for 9.0."""
    return list(_nvrtc("GetSupportedArchs"))


def _options(kernel: Kernel) -> list[str]:
    return [
        f"--gpu-architecture={kernel.target}",
        "--std=c++20",
        "--device-as-default-execution-space",
        f"--fmad={str(kernel.contract).lower()}",
        "--generate-line-info",
        "--ptxas-options=--verbose",
    ]


def _output(program: Any, name: str) -> bytes:
    buffer = bytearray(_nvrtc(f"Get{name}Size", program))
    _nvrtc(f"Get{name}", program, buffer)
    return bytes(buffer)


def compile_kernel(kernel: Kernel) -> tuple[bytes, str]:
    """A fresh cubin, and the log of NVRTC and ptxas."""
    (name, source), *headers = (
        (key.encode(), text.encode()) for key, text in kernel.files().items()
    )
    names, texts = map(list, zip(*headers, strict=True))
    program = _nvrtc("CreateProgram", source, name, len(names), texts, names)
    options = [option.encode() for option in _options(kernel)]

    def log() -> str:
        return _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")

    try:
        _nvrtc("CompileProgram", program, len(options), options)
        return _output(program, "CUBIN"), log()
    except CompileError as error:
        raise CompileError(f"{error} for {kernel}:\n{log()}") from None
    finally:
        _nvrtc("DestroyProgram", program)


def fingerprint() -> str:
    """Changes with any kernel's source, and with the compiler."""
    sources = [_read(path) for path in sorted(SOURCES.glob("*.cu*"))]
    return digest(repr((sources, version())).encode())


def _folder(kernel: Kernel) -> str:
    return f"{kernel.name}-{digest(repr((kernel.files(), _options(kernel), version())).encode())}"


def stored(kernel: Kernel, pattern: str) -> list[tuple[Path, bytes]]:
    """The files kept with a kernel whose names match."""
    return disk.read(_folder(kernel), pattern)


def store(kernel: Kernel, name: str, data: bytes) -> Path:
    return disk.write(_folder(kernel), name, data)


def build(kernel: Kernel) -> Path:
    """The path of a kernel's cubin, which is named by its hash so that damage shows."""
    for path, cubin in stored(kernel, "*.cubin"):
        if path.stem == digest(cubin):
            return path
    cubin, _ = compile_kernel(kernel)
    return store(kernel, f"{digest(cubin)}.cubin", cubin)
