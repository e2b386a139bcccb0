"""One benchmark row: a layer, a way to run it, and the call of gpuconv that does so."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

import gpuconv

DTYPES = {
    "u8": np.uint8,
    "u16": np.uint16,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}


class Arrays(NamedTuple):
    """What a row reads. Axes are always channels-first; only the order in memory varies."""

    x: Any
    weight: Any
    grad_output: Any


@dataclass(frozen=True)
class Row:
    family: str
    layer: str
    channels: int
    filters: int
    size: tuple[int, ...]
    taps: int
    stride: int = 1
    padding: int | Literal["causal"] = 0
    groups: int = 1
    batch: int = 32
    operation: Literal["conv", "conv_transpose", "max_pool", "avg_pool"] = "conv"
    gradient: Literal["", "dx", "dw"] = ""
    dtype: str = "f32"
    last: bool = False
    """Whether channels are adjacent in memory."""
    fast: bool = False
    reflected: bool = False
    """Whether the padding mirrors the image, as `scipy.ndimage`'s does by default."""
    axis: int | None = None
    """For one pass of a separable filter, the only axis that has taps and padding."""
    function: str = ""
    """For an adapter's row, the function that is timed."""

    @property
    def name(self):
        tags = self.dtype, "last" if self.last else "first", "fast" * self.fast, self.gradient
        return ":".join(filter(None, (self.layer, f"b{self.batch}", *tags)))

    @property
    def tolerance(self):
        """Of the largest output: loose enough for any order of sums, too tight for a lost tap."""
        rounded = {"f64": 1e-11, "f16": 5e-3, "bf16": 3e-2}
        return rounded.get(self.dtype, 5e-3 if self.fast else 2e-4)

    @property
    def rank(self):
        return len(self.size)

    @property
    def pooling(self):
        return self.operation.endswith("pool")

    @property
    def window(self):
        return self._along_axes(self.taps, elsewhere=1)

    @property
    def paddings(self):
        return self.padding if self.axis is None else self._along_axes(self.padding, elsewhere=0)

    def _along_axes(self, value, elsewhere):
        return tuple(value if self.axis in (None, i) else elsewhere for i in range(self.rank))

    @property
    def input_shape(self):
        return (self.batch, self.channels, *self.size)

    @property
    def weight_shape(self):
        if self.operation == "conv_transpose":
            return (self.channels, self.filters // self.groups, *self.window)
        return (self.filters, self.channels // self.groups, *self.window)

    @property
    def output_size(self):
        return gpuconv.output_size(self.size, self.window, self.stride, self.paddings)

    @property
    def products(self):
        positions = self.size if self.operation == "conv_transpose" else self.output_size
        return self.batch * prod(positions) * prod(self.weight_shape)

    def shrunk(self, products, cells):
        """This row with fewer samples or, failing that, a smaller image, to within the limits."""
        if self.products <= products and prod(self.input_shape) <= cells:
            return self
        if self.batch > 1:
            return replace(self, batch=self.batch // 2).shrunk(products, cells)
        size = list(self.size)
        size[size.index(max(size))] //= 2
        return replace(self, size=tuple(size)).shrunk(products, cells)

    def arrays(self, make):
        """The operands, each from ``make(shape, dtype)``."""

        def array(shape, dtype):
            if not self.last:
                return make(shape, dtype)
            return np.moveaxis(make((shape[0], *shape[2:], shape[1]), dtype), -1, 1)

        dtype = np.dtype(DTYPES[self.dtype])
        real = np.dtype(np.float32) if dtype.kind == "u" else dtype
        return Arrays(
            array(self.input_shape, dtype),
            None if self.pooling else array(self.weight_shape, real),
            array((self.batch, self.filters, *self.output_size), real) if self.gradient else None,
        )

    def call(self, arrays, **common):
        """The public function, bound to its arguments."""
        x, weight, dy = arrays
        function, *operands = {
            ("conv", ""): (gpuconv.conv, x, weight),
            ("conv", "dx"): (gpuconv.conv_grad_input, dy, weight, self.input_shape),
            ("conv", "dw"): (gpuconv.conv_grad_weight, dy, x, self.weight_shape),
            ("conv_transpose", ""): (gpuconv.conv_transpose, x, weight),
            ("max_pool", ""): (gpuconv.max_pool, x, self.window),
            ("max_pool", "dx"): (gpuconv.max_pool_grad, dy, x, self.window),
            ("avg_pool", ""): (gpuconv.avg_pool, x, self.window),
            ("avg_pool", "dx"): (gpuconv.avg_pool_grad, dy, self.input_shape, self.window),
        }[self.operation, self.gradient]
        if not self.pooling:
            common["groups"] = self.groups
        if self.fast:
            common["precision"] = "fast"
        if self.reflected:
            common["padding_mode"] = "symmetric"
        return partial(function, *operands, stride=self.stride, padding=self.paddings, **common)

    def plan(self, arrays, **common):
        call = self.call(arrays, **common)
        return gpuconv.explain(call.func, *call.args, **call.keywords)

    @property
    def problem(self):
        return self.plan(self.arrays(np.empty), device="cpu").problem


def random(shape, dtype):
    """Seeded data with no pattern: hardware multiplies zeros and ones faster."""
    generator = np.random.default_rng(shape)
    if dtype.kind in "iu":
        return generator.integers(256, size=shape, dtype=dtype)
    if dtype.kind == "c":
        return random((*shape, 2), np.finfo(dtype).dtype).view(dtype)[..., 0]
    values = generator.random(shape, np.float64 if dtype == np.float64 else np.float32)
    values -= 0.5
    return values.astype(dtype, copy=False)
