"""From a call of a named filter to its result: described and planned once, and then looked up."""

import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, get_args

import numpy as np

from gpuconv._api.arguments import omits_nan, one_of
from gpuconv._api.arrays import as_array, hand_back
from gpuconv._core import caches
from gpuconv._core.dtypes import DoesNotFit, DType, native, real_dtype, sum_dtype
from gpuconv._core.passes import Filter, FilterStep
from gpuconv._core.problem import Precision
from gpuconv._filters.devices import device_of, on_gpu, on_host

from . import _arguments, _devices
from ._devices import FilterCall

_STEP_BYTES = 24 << 10
_PLAIN = frozenset({int, float, str, bool, type(None)})
_steps: dict[Hashable, FilterStep] = {}
caches.register(_steps.clear)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_steps.clear)


class Context(NamedTuple):
    """What every named filter is told of its call. Complex data is described a part at a time."""

    ndim: int
    source: DType
    result: DType
    cval: float
    precision: Precision
    omit_nan: bool
    is_complex: bool

    @property
    def between(self) -> DType:
        """The dtype that SciPy rounds to between passes."""
        return sum_dtype(self.result)


DescribeFilter = Callable[..., Filter]
"""Takes a `Context` and a function's own arguments, and checks them."""


class Probe(NamedTuple):
    """Passed as `input`, it makes a function return what it would do instead of doing it."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)


def run(describe: DescribeFilter, input: Any, output: Any, *options: Any) -> Any:
    """`options` are ``precision, nan_policy, cval``, and then the arguments of `describe`."""
    if output is None and type(input) is np.ndarray and input.dtype.isnative:
        x, out, fresh = input, np.empty(input.shape, input.dtype), True
        gpu = None
    elif type(input) is Probe:
        return _described(describe, input, _result_dtype(input, output), options)
    else:
        x, fresh = as_array("input", input), _arguments.is_dtype(output)
        with device_of(x):
            out = _arguments.output_array(output, x, _result_dtype(x, output))
        gpu = None if type(x) is np.ndarray else x.device.id

    device = os.environ.get("GPUCONV_DEVICE")
    key = describe, x.shape, x.strides, x.dtype, out.dtype, gpu, device, key_of(options)
    step = _steps.get(key)
    if step is None:
        call = _described(describe, x, out.dtype, options).folded(x)
        caches.charge(_STEP_BYTES + call.nbytes)
        step = _steps[key] = _devices.prepare(call, x)
    try:
        step(x, out, fresh)
    except DoesNotFit as error:
        raise _arguments.with_cure(error) from None
    if gpu is not None:
        hand_back(input, output)
    return output if isinstance(output, np.ndarray) else out


def key_of(options: tuple[Any, ...]) -> Hashable:
    """Options by type and value: those with equal keys pass or fail the checks alike."""
    kinds = tuple(map(type, options))
    if _PLAIN.issuperset(kinds):
        return kinds, options
    return kinds, tuple([item if type(item) in _PLAIN else _by_value(item) for item in options])


def _by_value(option: Any) -> Hashable:
    """What stands for an option in a key. Whatever is not understood equals nothing else."""
    kind = type(option)
    if kind in _PLAIN or kind is complex:
        return kind.__name__, option
    if kind is tuple or kind is list or kind is range:
        return tuple(map(_by_value, option))
    if (kind is np.ndarray or isinstance(option, np.generic)) and not option.dtype.hasobject:
        return option.dtype, option.shape, option.tobytes()
    return _by_value(on_host(option)) if on_gpu(option) else object()


def _result_dtype(x: Any, output: Any) -> DType:
    source = _arguments.checked_dtype("input", x.dtype)
    return _arguments.result_dtype(output, source, source.kind == "c")


def _described(
    describe: DescribeFilter, x: Any, dtype: DType, options: tuple[Any, ...]
) -> FilterCall:
    precision, nan_policy, cval, *own = options
    source, result = _arguments.checked_dtype("input", x.dtype), native(dtype)
    one_of("precision", precision, get_args(Precision))
    omit_nan, fill = omits_nan(nan_policy), _arguments.constant(cval, source)
    is_complex = source.kind == "c"
    if omit_nan and is_complex:
        raise ValueError("nan_policy='omit' needs real input; filter its two parts separately")
    dtypes = real_dtype(source), real_dtype(result)
    parts = [
        describe(Context(x.ndim, *dtypes, part, precision, omit_nan, is_complex), *own)
        for part in ((fill.real, fill.imag) if is_complex else (fill.real,))
    ]
    return FilterCall(tuple(parts), dtype)
