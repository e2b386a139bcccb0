"""The one list of workloads, the class of each on either device, and each class's target."""

import re
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from . import suites
from .pair import Pair
from .row import Row


class Target(NamedTuple):
    ratio: float | None = None
    """The rival's time over ours. Without one, a class is shown but held to nothing."""
    rivals: tuple[str, ...] = ("torch",)
    """The fastest peer whose name starts with one of these is the rival."""
    seconds: float | None = None
    """A limit on our own time, in place of a ratio."""
    headline: bool = True
    """Whether the ratio counts toward `GOAL`."""


GOAL = {"cuda": 2.0, "cpu": 2.5}
"""For the geometric mean over the classes that have a ratio to reach."""
ROOFLINE_SHARE = 0.85
"""On a GPU, no row is asked for more than this share of its roofline."""

_GPU_LAYERS = {
    "depthwise": Target(3),
    "grouped": Target(2),
    "stem": Target(2),
    "dense-f64": Target(2),
    "dense-f32": Target(1.5),
    "dense-tensor": Target(1.2),
    "dense-tensor-last": Target(1),
}
TARGETS = {
    "cuda": {
        **_GPU_LAYERS,
        **{f"{name}-grad": target for name, target in _GPU_LAYERS.items()},
        "filter": Target(8, ("cupyx",)),
        "pooling": Target(2.5),
        "transposed": Target(3),
        "tiny": Target(seconds=15e-6),
        "large-fast": Target(None, ("cupyx", "torch")),
        "long-sum": Target(None, ("cupyx",)),
        "adapter-ndimage": Target(8, ("cupyx",), headline=False),
        "adapter-signal": Target(4, ("cupyx",), headline=False),
        "adapter-torch": Target(),
    },
    "cpu": {
        "dense-f32": Target(0.8),
        "dense-fast": Target(1.1),
        "dense-f64": Target(1.1),
        "grouped": Target(1.5),
        "depthwise": Target(1.2),
        "filter": Target(25, ("scipy.ndimage",)),
        "large-fast": Target(1.5, ("scipy",)),
        "pooling": Target(8),
        "gradients": Target(1.8),
        "tiny": Target(0.5),
        "depthwise-wide": Target(),
        "pooling-last": Target(1, headline=False),
        "pooling-grad": Target(1.5, headline=False),
        "long-sum": Target(None, ("scipy",)),
        "adapter-ndimage": Target(12, ("scipy",), headline=False),
        "adapter-signal": Target(None, ("scipy",)),
        "adapter-torch": Target(),
        "adapter-dask": Target(None, ("dask",)),
    },
}

SUITES = suites.discover()
for _suite in SUITES:
    for _device in _suite.devices:
        TARGETS[_device][_suite.name] = Target(getattr(_suite, _device), ("",), headline=False)


def conv(family, layer, channels, filters, size, taps, stride=1, **fields):
    fields.setdefault("padding", taps // 2)
    return Row(family, layer, channels, filters, size, taps, stride, **fields)


def depthwise(layer, channels, size, taps, stride=1, family="depthwise", **fields):
    return conv(family, layer, channels, channels, size, taps, stride, groups=channels, **fields)


def image(layer, size, taps, family="filter", **fields):
    return conv(family, layer, 1, 1, size, taps, batch=1, **fields)


def pool(layer, channels, size, taps, stride, padding=0, **fields):
    fields |= {"groups": channels, "operation": f"{layer[:3]}_pool"}
    return Row("pooling", layer, channels, channels, size, taps, stride, padding, **fields)


def transposed(layer, *shape, **fields):
    return conv("transposed", layer, *shape, operation="conv_transpose", **fields)


def vary(row, variants="first"):
    """One row for each comma-separated variant, written with the tags of `Row.name`."""
    fields = {
        "first": {},
        "last": {"last": True},
        "fast": {"fast": True},
        "b1": {"batch": 1},
        **{gradient: {"gradient": gradient} for gradient in ("dx", "dw")},
        **{dtype: {"dtype": dtype} for dtype in ("u8", "u16", "f16", "bf16", "f64")},
    }
    for variant in variants.split(","):
        yield replace(row, **{k: v for tag in variant.split() for k, v in fields[tag].items()})


_BOTH = "first, last"
_TRAINED = "first, last, b1, dx, dw"
_TENSOR = "fast, fast last, f16, f16 last"
_DENSE = f"{_TRAINED}, {_TENSOR}, f64"
_EVERY_GRADIENT = (
    "last dx, last dw, f64 dx, f64 dw, f16 dx, f16 dw, f16 last dx, f16 last dw, "
    "fast last dx, fast last dw"
)

_UNALIGNED = [
    *vary(depthwise("odd-3x3", 96, (75, 75), 3), "first, f16"),
    *vary(conv("stem", "inception-stem", 3, 32, (299, 299), 3, 2, padding=0)),
    *vary(conv("dense", "inception-3x3-35", 96, 96, (35, 35), 3)),
    *vary(pool("max-odd-3x3-s2", 64, (147, 147), 3, 2)),
    *vary(image("odd-5x5", (3001, 4003), 5), "first, u16"),
    *vary(image("reflected-9x9", (3001, 4003), 9, reflected=True), "first, u16"),
    *vary(image("reflected-5x5x5", (121, 301, 303), 5, reflected=True), "u16"),
    *vary(image("z-pass-17", (301, 303, 305), 17, reflected=True, axis=0), "first, u16"),
    *vary(image("y-pass-17", (301, 303, 305), 17, reflected=True, axis=1)),
]
"""Data as users hold it. A GPU pays for odd widths and borders in ways that a CPU does not."""

ROWS = [
    *_UNALIGNED,
    *vary(depthwise("mobilenet-3x3", 144, (56, 56), 3), f"{_TRAINED}, f16 last, last dx, last dw"),
    *vary(depthwise("mobilenet-3x3-s2", 96, (112, 112), 3, 2), "first, last, dx, dw"),
    *vary(depthwise("mobilenet-small-planes", 960, (7, 7), 3), _BOTH),
    *vary(depthwise("convnext-7x7", 96, (56, 56), 7), f"{_TRAINED}, bf16 last"),
    *vary(depthwise("convnext-7x7-deep", 384, (14, 14), 7), _BOTH),
    *vary(depthwise("replknet-13x13", 1024, (7, 7), 13)),
    *vary(depthwise("replknet-31x31", 128, (56, 56), 31), _BOTH),
    *vary(depthwise("causal-1d", 1024, (2048,), 4, padding="causal", batch=8), "first, bf16"),
    *vary(depthwise("volume-3x3x3", 32, (64, 64, 64), 3, batch=2), _BOTH),
    #
    *vary(conv("grouped", "resnext-4", 128, 128, (56, 56), 3, groups=32), f"{_TRAINED}, f16 last"),
    *vary(conv("grouped", "resnext-8-s2", 256, 256, (56, 56), 3, 2, groups=32)),
    *vary(conv("grouped", "resnext-16", 512, 512, (14, 14), 3, groups=32), _BOTH),
    #
    *vary(conv("stem", "resnet-stem", 3, 64, (224, 224), 7, 2), f"{_TRAINED}, f16 last"),
    *vary(conv("stem", "alexnet-stem", 3, 64, (224, 224), 11, 4, padding=2)),
    *vary(conv("stem", "filter-bank", 3, 8, (2160, 3840), 5, 2, batch=1), "u8, u8 last"),
    *vary(conv("stem", "unet-3d-stem", 1, 16, (96, 96, 96), 3, batch=2)),
    #
    *vary(image("image-3x3", (4096, 4096), 3), "first, u8"),
    *vary(image("image-7x7", (4096, 4096), 7), "first, u16, f64"),
    *vary(image("image-15x15", (4096, 4096), 15)),
    *vary(image("image-31x31", (4096, 4096), 31)),
    *vary(image("small-image-5x5", (512, 512), 5)),
    *vary(image("signal-63", (1 << 24,), 63)),
    *vary(image("volume-7x7x7", (256, 256, 256), 7)),
    *vary(image("lags-32", (1 << 22,), (1 << 22) - 31, "long-sum", padding=0)),
    #
    *vary(image("image-31x31", (4096, 4096), 31, "large-fast"), "fast"),
    *vary(image("image-101x101", (2048, 2048), 101, "large-fast"), "fast"),
    *vary(image("signal-1025", (1 << 22,), 1025, "large-fast"), "fast"),
    *vary(image("volume-15x15x15", (128, 128, 128), 15, "large-fast"), "fast"),
    *vary(depthwise("replknet-31x31", 128, (56, 56), 31, family="large-fast", batch=8), "fast"),
    #
    *vary(pool("max-2x2", 64, (112, 112), 2, 2), "first, last, b1, dx"),
    *vary(pool("max-3x3-s2", 64, (112, 112), 3, 2, 1), "first, last, f16 last, dx, last dx"),
    *vary(pool("max-3x3-s1", 192, (28, 28), 3, 1, 1), "first, dx"),
    *vary(pool("max-13x13-s1", 256, (20, 20), 13, 1, 6)),
    *vary(pool("max-2x2x2", 32, (64, 64, 64), 2, 2, batch=4), "first, dx"),
    *vary(pool("avg-2x2", 128, (56, 56), 2, 2), "first, last, dx"),
    *vary(pool("avg-3x3-s1", 192, (35, 35), 3, 1, 1), "first, dx"),
    *vary(pool("avg-3x3x3-s2", 32, (64, 64, 64), 3, 2, 1, batch=4)),
    *vary(pool("avg-global", 2048, (7, 7), 7, 7), _BOTH),
    #
    *vary(transposed("unet-up-2x2", 128, 64, (64, 64), 2, 2, padding=0), "first, last, b1"),
    *vary(transposed("decoder-4x4", 64, 3, (64, 64), 4, 2, padding=1)),
    *vary(transposed("grouped-up-4x4", 128, 128, (56, 56), 4, 2, padding=1, groups=32)),
    *vary(transposed("bilinear-up-4x4", 64, 64, (56, 56), 4, 2, padding=1, groups=64)),
    *vary(transposed("unet-3d-up", 64, 32, (32, 32, 32), 2, 2, padding=0, batch=2), _BOTH),
    #
    *vary(conv("dense", "resnet-3x3-56", 64, 64, (56, 56), 3), f"{_DENSE}, f64 last, f64 b1"),
    *vary(conv("dense", "resnet-3x3-14", 256, 256, (14, 14), 3), f"{_DENSE}, {_EVERY_GRADIENT}"),
    *vary(conv("dense", "resnet-3x3-7", 512, 512, (7, 7), 3), "first, b1, f16 last, f16 last b1"),
    *vary(conv("dense", "resnet-3x3-s2", 128, 128, (56, 56), 3, 2), "first, f64, f16 last, dx, dw"),
    *vary(conv("dense", "resnet-1x1", 256, 64, (56, 56), 1), "first, last, f64, f16, f16 last"),
    *vary(conv("dense", "unet-3d", 32, 32, (64, 64, 64), 3, batch=2), "first, f64, bf16 last, dw"),
    *vary(conv("dense", "vae-3x3", 256, 256, (256, 256), 3, batch=1), "fast, bf16, bf16 last"),
    *vary(conv("dense", "audio-1d", 128, 128, (4096,), 7, batch=8), "first, f16"),
    #
    *vary(conv("tiny", "tiny-conv", 3, 4, (8, 8), 3, batch=1)),
    *vary(image("tiny-filter", (6, 6), 3, "tiny")),
    *vary(replace(pool("max-tiny", 4, (8, 8), 2, 2, batch=1), family="tiny")),
    #
    *(
        image(f"{function}-{taps}", size, taps, f"adapter-{module}", function=function)
        for module, function, size, taps in (
            ("ndimage", "correlate", (4096, 4096), 7),
            ("ndimage", "convolve", (256, 256, 256), 5),
            ("ndimage", "correlate1d", (1 << 24,), 25),
            ("signal", "convolve2d", (4096, 4096), 5),
            ("signal", "correlate", (1 << 24,), 65),  # In cupyx, method="auto" takes one axis only.
        )
    ),
    conv("adapter-torch", "torch.conv2d", 64, 64, (56, 56), 3, function="conv2d"),
    depthwise("torch.conv2d-depthwise", 96, (56, 56), 7, family="adapter-torch", function="conv2d"),
    replace(
        pool("max", 64, (112, 112), 3, 2, 1, function="max_pool2d"),
        family="adapter-torch",
        layer="torch.max_pool2d",
    ),
    image("dask.conv", (256, 256, 256), 3, "adapter-dask", function="conv"),
]


def _gpu_class(row):
    name = row.family
    if name == "dense" and (row.fast or row.dtype.endswith("f16")):
        name = "dense-tensor-last" if row.last else "dense-tensor"
    elif name == "dense":
        name = f"dense-{row.dtype}"
    return f"{name}-grad" if row.gradient and not row.pooling else name


def _cpu_class(row):
    if row.dtype.endswith("f16") or (row.fast and row.gradient):
        return None  # These rows are there for tensor cores.
    if row.family == "pooling":
        return "pooling-grad" if row.gradient else "pooling-last" if row.last else "pooling"
    if row.gradient or row.family == "transposed":
        return "gradients"
    if row.family in ("dense", "stem"):
        return "dense-fast" if row.fast else "dense-f64" if row.dtype == "f64" else "dense-f32"
    return "depthwise-wide" if row.family == "depthwise" and row.taps > 7 else row.family


def _cpu_sized(row):
    """Small enough that the slowest peer takes about 0.2 s a call on two cores, by estimate."""
    if row.family == "large-fast":  # No peer's time grows with the taps.
        return row.shrunk(products=float("inf"), cells=1 << 22)
    on_blas = row.channels // row.groups * row.filters // row.groups >= 16
    return row.shrunk(products=4e9 if on_blas else 3e8, cells=1 << 23)


class Workload(NamedTuple):
    category: str
    row: Row | Pair

    def __str__(self):
        return f"{self.category}/{self.row.name}"


def layers(device, patterns=()):
    """Those of `select` that are one call of the core, and so have a `Problem`."""
    return [workload for workload in select(device, patterns) if isinstance(workload.row, Row)]


def select(device, patterns=()):
    """A device's workloads whose ``class/row`` matches any of the regular expressions."""
    classify = _gpu_class if device == "cuda" else _cpu_class
    on_cpu = (_cpu_sized(row) for row in ROWS if row not in _UNALIGNED)
    sized = ROWS if device == "cuda" else dict.fromkeys(on_cpu)
    workloads = [
        Workload(category, row)
        for category in TARGETS[device]
        for row in sized
        if classify(row) == category
    ]
    for suite in SUITES:
        workloads += [Workload(suite.name, pair) for pair in suite.pairs if device in suite.devices]
    return [w for w in workloads if any(re.search(p, str(w)) for p in patterns or [""])]


def interleaved(workloads):
    """One row of each class in turn, so that a run that is cut short has seen every class."""
    classes = {}
    for workload in workloads:
        classes.setdefault(workload.category, []).append(workload)
    return [workload for turn in zip_longest(*classes.values()) for workload in turn if workload]
