"""Say which device gpuconv will use, or compare every GPU algorithm with the CPU."""

import argparse
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

import gpuconv
from gpuconv import ndimage, signal

from ._core import disk
from ._core.dtypes import Array
from ._cuda import runtime
from ._cuda.runtime import compiler

Case = tuple[str, "partial[Any]"]


def info() -> int:
    """Say which device will be used and, if it is not the GPU, why."""
    facts = {
        "gpuconv": gpuconv.__version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
    }
    setting = os.environ.get("GPUCONV_DEVICE") or "auto"
    try:
        gpu = runtime.require()
        gpu.start()
    except gpuconv.NoGpuError as error:
        automatic, forced = f"cpu, because there is {error}", f"none, because there is {error}"
    else:
        card = gpu.card()
        automatic = "cuda, for GPU arrays and for NumPy arrays whose work repays the copies"
        forced = "cuda"
        facts |= {
            "CuPy": gpu.cupy.__version__,
            "NVRTC": "{}.{}".format(*compiler.version()),
            "GPU": f"{card.name}, sm_{card.arch}, {card.multiprocessors} multiprocessors",
            "cache": str(disk.cache_root()),
        }
    devices = {"auto": automatic, "cuda": forced, "cpu": "cpu"}
    device = devices.get(setting, f"none, because the choices are {', '.join(devices)}")
    facts["device"] = device if setting == "auto" else f"with GPUCONV_DEVICE={setting}, {device}"
    print("\n".join(f"{name:<8} {value}" for name, value in facts.items()))
    return 0


def _cases() -> Iterator[Case]:
    """Small calls that between them reach every algorithm. No size fills a tile evenly."""
    rng = np.random.default_rng(0)

    def whole(dtype: str, *shape: int) -> Array:
        """Numbers so small that every order of summation is exact, even in float16."""
        return rng.integers(0 if dtype == "uint8" else -2, 3, shape).astype(dtype)

    def trained(name: str, x: Array, weight: Array, **options: Any) -> Iterator[Case]:
        forward = partial(gpuconv.conv, x, weight, **options)
        dy = whole(weight.dtype.name, *forward(device="cpu").shape)
        yield name, forward
        yield f"{name}, dx", partial(gpuconv.conv_grad_input, dy, weight, x.shape, **options)
        yield f"{name}, dw", partial(gpuconv.conv_grad_weight, dy, x, weight.shape, **options)

    for dtype in ("float32", "float16", "float64"):
        x, weight = whole(dtype, 2, 9, 11, 32), whole(dtype, 40, 32, 3, 3)
        yield from trained(f"dense {dtype}", x, weight, padding=1, channels_last=True)
    x, weight, bias = whole("float32", 2, 32, 13, 9), whole("float32", 32, 32, 3, 3), [1.0] * 32
    layer = partial(gpuconv.conv, x, weight, bias, 2, "same", activation="relu")
    yield "dense, fast", partial(layer, precision="fast")
    yield "transposed", partial(gpuconv.conv_transpose, x, weight, bias, 2)
    yield from trained("depthwise", x, weight[:, :1], padding=1, groups=32)

    reals = rng.standard_normal(x.shape, np.float32)
    yield "reproducible", partial(gpuconv.conv, reals, weight, precision="reproducible")
    photo, bank = whole("uint8", 37, 45, 3), whole("float32", 4, 3, 5, 5)
    borders: dict[str, Any] = {"padding": "same", "padding_mode": "reflect"}
    yield "uint8 photo", partial(gpuconv.conv2d, photo, bank, None, 2, channels_last=True)
    image, taps = whole("float32", 50, 70), whole("float32", 9, 9)
    yield "filter", partial(gpuconv.conv2d, image, taps, **borders)
    rank_one = np.outer(taps[0], taps[1])
    yield "filter, fast", partial(gpuconv.conv2d, image, rank_one, precision="fast")
    yield "long sum", partial(gpuconv.conv1d, whole("float32", 20007), whole("float32", 20000))
    yield "integer volume", partial(gpuconv.conv3d, whole("int32", 5, 6, 7), [[[1, -2]]] * 2)
    yield "complex", partial(gpuconv.conv2d, image + 1j * image[::-1], taps[:3, :3] * (1 + 2j))

    window: dict[str, Any] = {"kernel_size": (3, 3), "stride": 2, "padding": 1}
    dy = whole("float32", 2, 32, 7, 5)
    yield "max pool", partial(gpuconv.max_pool, x, **window)
    yield "max pool, dx", partial(gpuconv.max_pool_grad, dy, x, **window)
    window["divisor_override"] = 8  # Dividing by a power of two is exact.
    yield "average pool", partial(gpuconv.avg_pool, x, **window)
    yield "average pool, dx", partial(gpuconv.avg_pool_grad, dy, x.shape, **window)
    yield "global pool", partial(gpuconv.max_pool, x, x.shape[2:])
    yield "min pool, wrapped", partial(gpuconv.min_pool2d, x, 3, 1, 1, padding_mode="circular")
    yield "adaptive average", partial(gpuconv.adaptive_avg_pool2d, x, 5, precision="reproducible")
    yield "adaptive max, dx", partial(gpuconv.adaptive_max_pool_grad2d, dy, x, dy.shape[2:])
    indices = gpuconv.max_pool2d(x, 3, 2, 1, return_indices=True, device="cpu")[1]
    yield "unpool", partial(gpuconv.max_unpool2d, dy, indices, 3, 2, 1)
    yield "unpool, dx", partial(gpuconv.max_unpool_grad2d, x, indices, 3, 2, 1)
    holes: dict[str, Any] = {"nan_policy": "omit", "precision": "reproducible"}
    yield "holes", partial(gpuconv.conv2d, np.where(image > 1, np.nan, image), abs(taps), **holes)


def _filter_cases() -> Iterator[Case]:
    """The stand-ins that have kernels of their own. The first argument goes to the device."""
    rng = np.random.default_rng(0)
    volume = rng.integers(0, 2**16, (23, 19, 45), np.uint16)
    image, ring = rng.integers(0, 9, (37, 301)).astype(np.float32), np.eye(31)[::-1] + np.eye(31)
    ball = np.square(np.indices((5, 5, 5)) - 2).sum(axis=0) <= 4
    modes: Any = "wrap", "constant", "mirror"
    yield "gaussian", partial(ndimage.gaussian_filter, volume, 0.8, mode=modes)
    yield "box", partial(ndimage.uniform_filter, volume, (5, 4, 7))
    yield "minimum", partial(ndimage.minimum_filter, image, 5)
    yield "sobel", partial(ndimage.sobel, image)
    yield "top-hat", partial(ndimage.white_tophat, volume[0], footprint=ball[2])
    yield "dilation", partial(ndimage.grey_dilation, volume, footprint=ball)
    yield "sparse kernel", partial(ndimage.correlate, image, ring)
    yield "resampling", partial(lambda x: signal.upfirdn(image[0, :40], x, 7, 5), image)


def _on_gpu(call: "partial[Any]") -> Any:
    gpu = runtime.require()
    with patch.dict(os.environ, GPUCONV_DEVICE="cuda"):
        return gpu.download(call.func(gpu.upload(call.args[0]), *call.args[1:], **call.keywords))


def _fault(call: "partial[Any]", algorithm: str, expected: Array) -> str | None:
    """What is wrong with an algorithm's result, if anything."""
    try:
        result = call(device="cuda", algorithm=algorithm) if algorithm else _on_gpu(call)
    except Exception as error:  # Report it, and go on to the other algorithms.
        return f"raised {error!r}"
    # Transforms round even whole numbers, but by far less than the 1 that a lost term costs.
    allowed = 0.01 if call.keywords.get("precision") == "fast" else 0
    wrong = np.count_nonzero(~(np.abs(result - (expected + 0.0)) <= allowed))
    return f"{wrong} of {expected.size} cells differ from the CPU's" if wrong else None


def _trials() -> Iterator[tuple[str, "partial[Any]", str, Array]]:
    """Each case with each of its algorithms, if it has a choice, and the CPU's result."""
    for name, call in _cases():
        expected = call(device="cpu")
        plan = gpuconv.explain(call.func, *call.args, **call.keywords, device="cuda")
        yield from ((name, call, algorithm, expected) for algorithm in plan.candidates)
    for name, call in _filter_cases():
        with patch.dict(os.environ, GPUCONV_DEVICE="cpu"):
            expected = call()
        yield name, call, "", expected


def check() -> int:
    """Compare every algorithm that this GPU can run with the CPU."""
    try:
        runtime.require().start()
    except gpuconv.NoGpuError as error:
        print(f"Nothing to check: {error}", file=sys.stderr)
        return 2
    card = runtime.require().card()
    print(f"Comparing the {card.name} with the CPU. A first run compiles each kernel.")
    faults = []
    for name, call, algorithm, expected in _trials():
        faults.append(fault := _fault(call, algorithm, expected))
        print(f"{name:<20} {algorithm:<10} {f'FAILED: {fault}' if fault else 'ok'}", flush=True)
    print(f"{faults.count(None)} of {len(faults)} agree.")
    return int(any(faults))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m gpuconv", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command in (info, check):
        commands.add_parser(command.__name__, help=command.__doc__).set_defaults(run=command)
    run: Callable[[], int] = parser.parse_args(argv).run
    return run()


if __name__ == "__main__":
    sys.exit(main())
