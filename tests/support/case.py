"""A call with its data left out, and how to make that call and its reference."""

import zlib
from dataclasses import dataclass, field, replace
from math import prod

import ml_dtypes
import numpy as np

import gpuconv
from gpuconv._cuda import algorithms
from tests.support import reference

ARGUMENTS = {
    "conv": ("x", "weight"),
    "conv_transpose": ("x", "weight"),
    "conv_grad_input": ("grad_output", "weight", "input_shape"),
    "conv_grad_weight": ("grad_output", "x", "weight_shape"),
    "max_pool": ("x", "kernel_size"),
    "min_pool": ("x", "kernel_size"),
    "avg_pool": ("x", "kernel_size"),
    "max_pool_grad": ("grad_output", "x", "kernel_size"),
    "avg_pool_grad": ("grad_output", "input_shape", "kernel_size"),
}
"""The required arguments of each function."""
FUNCTIONS = tuple(ARGUMENTS)
ARGUMENTS |= {
    "adaptive_avg_pool": ("x", "output_size"),
    "adaptive_max_pool": ("x", "output_size"),
    "adaptive_avg_pool_grad": ("grad_output", "input_shape", "output_size"),
    "adaptive_max_pool_grad": ("grad_output", "x", "output_size"),
}
GEOMETRY = ("stride", "padding", "dilation", "ceil_mode")
FORWARD_ONLY = ("activation", "return_indices", "nan_policy")


def _with_gaps(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


@dataclass(frozen=True)
class Case:
    """Operands and results are ``(N, C, *spatial)`` here, whatever `layout` the library sees."""

    name: str
    function: str
    shape: tuple
    """Of `x`."""
    window: tuple
    """The shape of the weight, the pooling window, or an adaptive pooling's output size."""
    options: dict = field(default_factory=dict)
    dtypes: str = "float32"
    """One for all the operands, or one for each in the order `x`, `grad_output`, weight, bias."""
    layout: str = "first"
    """Or "last", or "stored_last" for channels-first axes over channels-last memory."""
    precision: str = "full"
    bias: bool = False
    out: str | None = None
    """The dtype of an `out` argument, if there is one."""
    batch: tuple | None = None
    """The batch axes that `N` is split into."""
    quick: bool = False
    """Whether `make test` runs it on the simulator, where each kernel costs a compilation."""

    def __str__(self):
        return f"{self.function}-{self.name}"

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def pooling(self):
        return "pool" in self.function

    @property
    def axes(self):
        if self.function == "conv_transpose":
            names = (*GEOMETRY, "output_padding")
            geometry = {name: self.options[name] for name in names if name in self.options}
            return reference.transposed_axes(self.shape[2:], self.window[2:], **geometry)
        geometry = {name: self.options[name] for name in GEOMETRY if name in self.options}
        if self.pooling:
            return reference.pooling_axes(self.shape[2:], self.window, **geometry)
        return reference.axes_of(self.shape[2:], self.window[2:], **geometry)

    @property
    def y_shape(self):
        """Of the forward result."""
        if "adaptive" in self.function:
            return (*self.shape[:2], *self.window)
        if self.function == "conv_transpose":
            channels = self.window[1] * self.options.get("groups", 1)
            return (self.shape[0], channels, *(axis.size for axis in self.axes))
        channels = self.shape[1] if self.pooling else self.window[0]
        return (self.shape[0], channels, *(axis.out for axis in self.axes))

    @property
    def result_shape(self):
        if self.function == "conv_grad_weight":
            return self.window
        return self.shape if "grad" in self.function else self.y_shape

    def operand_dtypes(self):
        names = [n for n in ("x", "grad_output", "weight") if n in ARGUMENTS[self.function]]
        given = [dtype_named(name) for name in self.dtypes.split()]
        return dict(zip(names + ["bias"] * self.bias, given + given[-1:] * 2, strict=False))

    def operands(self, numbers, seed=0):
        """Seeded arrays, drawn by `whole_numbers` or `real_numbers`."""
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), seed])
        y = self.y_shape
        shapes = {"x": self.shape, "grad_output": y, "weight": self.window, "bias": y[1:2]}
        return {n: numbers(rng, shapes[n], dtype) for n, dtype in self.operand_dtypes().items()}

    def _arguments(self, operands, input_shape):
        sizes = {"input_shape": input_shape, "weight_shape": self.window}
        known = {**sizes, "kernel_size": self.window, "output_size": self.window, **operands}
        return [known[name] for name in ARGUMENTS[self.function] + ("bias",) * ("bias" in operands)]

    def reference(self, operands):
        """The unrounded results."""
        function = getattr(reference, self.function)
        with np.errstate(all="ignore"):
            return _as_tuple(function(*self._arguments(operands, self.shape), **self.options))

    def _laid_out(self, planes):
        planes = planes.reshape(*self._batch_axes, *planes.shape[1:])
        if self.layout == "first":
            return np.ascontiguousarray(planes)
        last = np.moveaxis(planes, len(self._batch_axes), -1).copy()
        return last if self.layout == "last" else np.moveaxis(last, -1, len(self._batch_axes))

    @property
    def _batch_axes(self):
        return self.shape[:1] if self.batch is None else self.batch

    def planes(self, result):
        if self.function == "conv_grad_weight":
            return result
        first = len(self._batch_axes)
        assert result.shape[:first] == self._batch_axes
        result = np.moveaxis(result, -1, first) if self.layout == "last" else result
        return result.reshape(prod(self._batch_axes), *result.shape[first:])

    def call(self, operands, hold=np.asarray, hold_out=_with_gaps, **common):
        """The library's function, arguments and keywords.

        `hold` and `hold_out` turn a plain array into the operand, and the `out`, that is passed.
        """
        arrays = {
            name: hold(array if name in ("weight", "bias") else self._laid_out(array))
            for name, array in operands.items()
        }
        input_shape = self._laid_out(np.empty(self.shape, bool)).shape
        keywords = {**self.options, "precision": self.precision, **common}
        if self.layout == "last":
            keywords["channels_last"] = True
        if self.out is not None:
            out = np.ones(self.result_shape, dtype_named(self.out))
            out = out if self.function == "conv_grad_weight" else self._laid_out(out)
            keywords["out"] = hold_out(out)
        return getattr(gpuconv, self.function), self._arguments(arrays, input_shape), keywords

    def explain(self, operands, **common):
        function, arguments, keywords = self.call(operands, **common)
        return gpuconv.explain(function, *arguments, **keywords)

    def programs(self, card, times=1):
        """The launches of each GPU algorithm that can run this case, on `times` its samples."""
        problem = self.explain(self.operands(whole_numbers), device="cpu").problem
        return algorithms.dense_programs(problem.but(batch=problem.batch * times), card)

    def run(self, operands, **common):
        """The library's results, on the host."""
        function, arguments, keywords = self.call(operands, **common)
        results = _as_tuple(function(*arguments, **keywords))
        assert results[0] is keywords.get("out", results[0])
        return tuple(self.planes(on_host(result)) for result in results)

    def with_function(self, function):
        """The same layer in another of its directions."""
        if "grad" not in function:
            return self.but(function=function)
        options = {name: value for name, value in self.options.items() if name not in FORWARD_ONLY}
        return self.but(function=function, options=options, bias=False)


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def dtype_named(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def whole_numbers(rng, shape, dtype):
    """Small enough that every sum is exact, with many ties for max pooling."""
    if dtype.kind == "c":
        return (rng.integers(-4, 5, shape) + 1j * rng.integers(-4, 5, shape)).astype(dtype)
    low, high = {"b": (0, 2), "u": (0, 9)}.get(dtype.kind, (-4, 5))
    return rng.integers(low, high, shape).astype(dtype)


def real_numbers(rng, shape, dtype):
    """Normal floats, or integers so wide that their sums would not survive a float64."""
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        low, high = max(np.iinfo(dtype).min, -(2**27)), min(np.iinfo(dtype).max, 2**27)
        return rng.integers(low, high, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)
