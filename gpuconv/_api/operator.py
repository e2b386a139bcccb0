"""Prepared operators: one convolution with fixed weights, applied many times."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.constants import Constants, derived
from gpuconv._core.dtypes import DType
from gpuconv._core.problem import Shape
from gpuconv._cuda import runtime
from gpuconv._plan.plan import Plan
from gpuconv._plan.streaming import on_gpu_for_good

from . import convolution, dispatch, gradients
from .arrays import adopt, as_array, hand_back
from .operations import explain

_RANKS = "", "1d", "2d", "3d"
_ADJOINTS = {
    getattr(convolution, forward + rank): getattr(module, adjoint + rank)
    for forward, module, adjoint in (
        ("conv", gradients, "conv_grad_input"),
        ("conv_transpose", convolution, "conv"),
    )
    for rank in _RANKS
}
_SHARED_WITH_ADJOINT = "stride", "dilation", "groups", "channels_last", "precision", "device"


def _own_copy(name: str, value: Any) -> Any:
    """A copy on the host. A list stays one, so that it goes on taking each input's precision."""
    if value is None:
        return None
    array = as_array(name, value)
    if runtime.is_device_array(array):
        return runtime.require().download(array)
    return list(np.array(array)) if isinstance(value, list | tuple) else np.array(array)


class Operator:
    """A convolution whose weights are fixed, as `prepare` returns it.

    It is a linear operator for SciPy and PyLops as it is. It may be pickled, and called from
    several threads.

    Attributes
    ----------
    input_shape, output_shape : tuple of int
    shape : (int, int)
        The cells of the output and of the input, as for a matrix.
    dtype : numpy.dtype
        Of the result, for an input like the example.
    plan : Plan
        How such an input runs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        input_shape: Shape,
        weights: tuple[Any, Any],
        options: dict[str, Any],
        plan: Plan,
    ) -> None:
        self.input_shape, self.output_shape, self.plan = input_shape, plan.shape, plan
        self.shape = prod(self.output_shape), prod(input_shape)
        self.dtype: DType = plan.dtype
        self._function, self._weights, self._options = function, weights, options
        self._constants = Constants()
        self._on_host: dict[DType | None, list[Any]] = {}
        self._placed: dict[tuple[DType, int | None], list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.input_shape, self._weights, self._options, self.plan
        return _unpickled, (self._function.__name__, *fields)

    def __repr__(self) -> str:
        shapes = f"{self.input_shape} -> {self.output_shape} {self.dtype}"
        return f"<gpuconv.Operator {self._function.__name__}: {shapes}>"

    def __call__(self, x: Any, out: Any = None) -> Any:
        """Apply the operator to an array of shape `input_shape`, of any dtype and on any device."""
        array = self._checked("x", x, self.input_shape)
        result = self._function(array, *self._beside(array), out=out, **self._options)
        hand_back(x)
        return result

    def adjoint(self, y: Any, out: Any = None) -> Any:
        """Apply the conjugate transpose of the linear part to an array of shape `output_shape`."""
        self._require_linear("adjoint")
        array, options = self._checked("y", y, self.output_shape), self._options
        weight, adjoint = self._beside(array)[0], _ADJOINTS[self._function]
        shared = {name: options[name] for name in _SHARED_WITH_ADJOINT if name in options}
        # An algorithm that was named for one direction may be unable to run the other.
        algorithm = "tune" if options.get("algorithm") == "tune" else "auto"
        shared |= {"algorithm": algorithm, "out": out}
        if self.plan.problem.transposed:
            pairs = [(a.before, a.reach.stop - a.size) for a in self.plan.problem.axes]
            result = adjoint(array, _conjugate(weight), padding=pairs, **shared)
        else:
            borders = {"padding": self.plan.padding, "padding_mode": options["padding_mode"]}
            result = adjoint(array, weight, self.input_shape, **borders, **shared)
        hand_back(y)
        return result

    def matvec(self, x: Any) -> Any:
        """The operator on a flat vector, or on a matrix with one column."""
        return self._on_vector("matvec", self, x, self.input_shape)

    def rmatvec(self, y: Any) -> Any:
        """The adjoint on a flat vector, or on a matrix with one column."""
        return self._on_vector("rmatvec", self.adjoint, y, self.output_shape)

    _matvec, _rmatvec = matvec, rmatvec  # What `pylops.LinearOperator` calls on what it wraps.

    def _on_vector(self, name: str, apply: Callable[[Any], Any], vector: Any, shape: Shape) -> Any:
        self._require_linear(name)
        if self._weights[1] is not None:
            raise ValueError(f"{name} needs a linear operator; prepare one without a bias")
        array = as_array("the vector", vector)
        if array.shape not in ((prod(shape),), (prod(shape), 1)):
            raise ValueError(f"the vector has shape {array.shape}; {name} takes ({prod(shape)},)")
        return apply(array.reshape(shape)).reshape(-1, *array.shape[1:])

    def _require_linear(self, name: str) -> None:
        for option, linear in (("activation", None), ("nan_policy", "propagate")):
            if (value := self._options.get(option, linear)) != linear:
                raise ValueError(
                    f"{name} needs a linear operator; prepare one without {option}={value!r}"
                )

    @staticmethod
    def _checked(name: str, value: Any, shape: Shape) -> Any:
        array = as_array(name, value)
        if array.shape != shape:
            raise ValueError(
                f"{name} has shape {array.shape}, and this operator was prepared for {shape}; "
                "prepare another, or call the plain function"
            )
        return array

    def _beside(self, x: Any) -> list[Any]:
        """The weight and the bias as constants, on the device that will work on `x`."""
        index = None if type(x) is np.ndarray else x.device.id
        if (key := (x.dtype, index)) not in self._placed:
            arrays = self._as_arrays(x)
            if index is not None and dispatch.request(self._options).device != "cpu":
                gpu = runtime.require()
                with gpu.on_device(index):
                    arrays = [None if a is None else on_gpu_for_good(gpu, a) for a in arrays]
            self._placed[key] = arrays
        return self._placed[key]

    def _as_arrays(self, x: Any) -> list[Any]:
        """The weight and the bias as constants on the host. Lists take the precision of `x`."""
        key = x.dtype if any(isinstance(given, list) for given in self._weights) else None
        if key not in self._on_host:
            arrays = adopt(("x", "weight", "bias"), (x, *self._weights))[1:]
            self._on_host[key] = [None if a is None else self._constants.hold(a) for a in arrays]
        return self._on_host[key]


def _conjugate(weight: Any) -> Any:
    if weight.dtype.kind != "c":
        return weight
    if type(weight) is np.ndarray:
        return derived(weight, "conjugate", weight.conj)
    gpu = runtime.require()

    def on_gpu() -> Any:
        with gpu.on_device(weight.device.id):
            conjugate = weight.conj()
            gpu.synchronise()  # Later calls may come on any stream.
            return conjugate

    return derived(weight, "conjugate", on_gpu)


def _unpickled(name: str, *fields: Any) -> Operator:
    return Operator(getattr(convolution, name), *fields)


def prepare(function: Callable[..., Any], x: Any, /, *args: Any, **kwargs: Any) -> Operator:
    """Fix a convolution's weights, so that all that depends on them alone is done once.

    That is their upload, packing and splitting, Winograd's transform, and the spectrum.

    Parameters
    ----------
    function : callable
        Any form of `conv` or `conv_transpose`.
    x : array
        An example of the input. Only its shape, dtype, layout and device count.
    *args, **kwargs
        The function's other arguments, except `out`. The weight and the bias are copied.

    Returns
    -------
    Operator

    Examples
    --------
    >>> import numpy as np, gpuconv
    >>> blur = prepare(gpuconv.conv1d, np.empty(4), [1.0, 10], padding="same")
    >>> blur([1.0, 2, 3, 4])
    array([21., 32., 43.,  4.])
    >>> blur.adjoint([1.0, 0, 0, 0])
    array([ 1., 10.,  0.,  0.])
    """
    if not callable(function) or function not in _ADJOINTS:
        raise TypeError(f"function={function!r} must be a form of gpuconv.conv or conv_transpose")
    if kwargs.pop("out", None) is not None:
        raise TypeError("prepare takes no out; pass that when you call the operator")
    example = as_array("x", x)
    plan = explain(function, example, *args, **kwargs)
    bound = inspect.signature(function).bind(example, *args, **kwargs)
    bound.apply_defaults()
    options = {**bound.arguments.pop("common"), **bound.arguments}
    _, weight, bias = map(options.pop, ("x", "weight", "bias"))
    weights = _own_copy("weight", weight), _own_copy("bias", bias)
    operator = Operator(function, example.shape, weights, deepcopy(options), plan)
    if plan.device == "cuda" and runtime.is_device_array(example):
        # One call on zeros compiles, tunes and packs, so that even the first real one is quick.
        gpu = runtime.require()
        with gpu.on_device(example.device.id), suppress(MemoryError):
            operator(gpu.cupy.zeros_like(example))
            operator.plan = explain(function, example, *operator._beside(example), **options)
    return operator
