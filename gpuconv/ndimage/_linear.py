"""Gaussians, boxes and derivatives: weighted sums along one axis after another."""

import operator
from collections.abc import Sequence
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpuconv._core.dtypes import FLOAT32, FLOAT64, is_whole, result_dtype, sum_dtype
from gpuconv._core.geometry import PaddingMode
from gpuconv._core.passes import Filter, Pass
from gpuconv._filters.weights import FLOAT32_TAPS

from ._arguments import cells_before, chosen_axes, is_per_axis, padding_mode, per_axis, window_size
from ._calls import Context

_LEAST_SIGMA = 1e-15
"""SciPy leaves an axis alone unless its sigma is larger."""
_LEAST_FLOAT32_WEIGHT = 1e-30
"""For the product of each pass's smallest weight. Smaller ones could underflow in float32."""


def _filter(call: Context, *branches: Sequence[Pass], magnitude: bool = False) -> Filter:
    """Sums are float32 only where nothing cancels, in this pass or in a later one."""
    weighted = [step.weights for branch in branches for step in branch if step.weights]
    cancels = any(min(weights) < 0 for weights in weighted) or len(branches) > 1 or magnitude
    if call.omit_nan and cancels:
        raise ValueError("nan_policy='omit' needs weights that are not negative; pass order=0")
    benign = not cancels and all(len(weights) <= FLOAT32_TAPS for weights in weighted)
    benign = benign and prod(map(min, weighted)) > _LEAST_FLOAT32_WEIGHT
    single = sum_dtype(result_dtype(call.source, call.result)) == FLOAT32
    narrow = call.precision == "fast" or (call.precision == "full" and benign)
    in_float32 = narrow and single and not (is_whole(call.result) or call.omit_nan)
    return Filter(
        tuple(map(tuple, branches)),
        call.result,
        signs=(1,) * len(branches),
        magnitude=magnitude,
        sums=FLOAT32 if in_float32 else FLOAT64,
        omit_nan=call.omit_nan,
        precision=call.precision,
    )


def _sum(call: Context, axis: int, weights: Sequence[float], mode: Any) -> Pass:
    taps, floats = len(weights), tuple(map(float, weights))
    return Pass("sum", axis, taps, taps // 2, padding_mode(mode), call.cval, call.between, floats)


def weighted(
    call: Context, axis: int, weights: Sequence[float], before: int, mode: PaddingMode
) -> Filter:
    """One pass whose arguments have been checked."""
    floats = tuple(map(float, weights))
    window = Pass("sum", axis, len(floats), before, mode, call.cval, call.between, floats)
    return _filter(call, [window])


@np.errstate(all="ignore")
def _gaussian_weights(sigma: Any, order: Any, truncate: Any, radius: Any) -> list[float]:
    """A derivative of a bell is the bell times a Hermite polynomial of ``x / sigma``."""
    sigma = float(sigma)
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    if not isinstance(radius, Integral) or radius < 0:
        raise ValueError(
            f"the radius is {radius!r}, from `radius` or `truncate * sigma`; "
            "it must be an int that is not negative"
        )
    if order < 0:
        raise ValueError(f"order={order!r} must not be negative")
    if not sigma:
        raise ZeroDivisionError("sigma is 0; `gaussian_filter` takes that to mean no filtering")
    scaled = np.arange(-int(radius), int(radius) + 1) / sigma
    bell = np.exp(-(scaled**2) / 2)
    previous, hermite = np.zeros_like(bell), np.ones_like(bell)
    for degree in range(operator.index(order) if order else 0):
        previous, hermite = hermite, (scaled * hermite - degree * previous / sigma) / sigma
    weights: list[float] = (hermite * (bell / bell.sum())).tolist()
    return weights


def _gaussians(
    call: Context,
    axes: Sequence[int],
    sigma: Any,
    order: Any,
    mode: Any,
    truncate: Any,
    radius: Any,
) -> list[Pass]:
    named = {"sigma": sigma, "order": order, "radius": radius, "mode": mode}
    along = zip(axes, *(per_axis(*item, len(axes)) for item in named.items()), strict=True)
    return [
        _sum(call, axis, _gaussian_weights(sigma, order, truncate, radius), mode)
        for axis, sigma, order, radius, mode in along
        if sigma > _LEAST_SIGMA
    ]


def gaussian(
    call: Context, sigma: Any, order: Any, mode: Any, truncate: Any, radius: Any, axes: Any
) -> Filter:
    chosen = chosen_axes(axes, call.ndim)
    return _filter(call, _gaussians(call, chosen, sigma, order, mode, truncate, radius))


def gaussian1d(
    call: Context, sigma: Any, order: Any, mode: Any, truncate: Any, radius: Any, axis: Any
) -> Filter:
    weights = _gaussian_weights(sigma, order, truncate, radius)
    return _filter(call, [_sum(call, normalize_axis_index(axis, call.ndim), weights, mode)])


def gaussian_derivatives(
    call: Context, order: int, sigma: Any, mode: Any, truncate: Any, radius: Any, axes: Any
) -> Filter:
    """The magnitude of the first derivatives, or the sum of the second.

    As in SciPy, the derivative along an axis uses that axis's mode in all its passes, and the
    gradient smooths along every axis, chosen or not, unless `sigma` is only for the chosen ones.
    """
    chosen, every = chosen_axes(axes, call.ndim), range(call.ndim)
    only_chosen = order == 2 or (is_per_axis(sigma) and len(sigma) != call.ndim)
    if only_chosen and len(chosen) < call.ndim:
        sigma = _spread("sigma", sigma, chosen, call.ndim, 0)
    if is_per_axis(radius) and len(radius) != call.ndim:
        radius = _spread("radius", radius, chosen, call.ndim, None)
    branches = [
        _gaussians(call, every, sigma, [order * (a == axis) for a in every], own, truncate, radius)
        or [_sum(call, axis, [1], own)]
        for axis, own in zip(chosen, per_axis("mode", mode, len(chosen)), strict=True)
    ]
    return _combined(call, branches, magnitude=order == 1)


def _spread(name: str, value: Any, axes: Sequence[int], ndim: int, default: Any) -> list[Any]:
    """A value for every axis, from one for each of `axes`."""
    given = dict(zip(axes, per_axis(name, value, len(axes)), strict=True))
    return [given.get(axis, default) for axis in range(ndim)]


def _combined(call: Context, branches: list[list[Pass]], magnitude: bool = False) -> Filter:
    if not branches:
        return _filter(call, [])
    # SciPy's sum of bools is true if any term is, as their magnitude is.
    return _filter(call, *branches, magnitude=magnitude or call.result.kind == "b")


def laplace(call: Context, mode: Any, axes: Any) -> Filter:
    chosen = chosen_axes(axes, call.ndim)
    along = zip(chosen, per_axis("mode", mode, len(chosen)), strict=True)
    return _combined(call, [[_sum(call, axis, [1, -2, 1], own)] for axis, own in along])


def edges(call: Context, centre: int, axis: Any, mode: Any) -> Filter:
    """A central difference along one axis, and ``[1, centre, 1]`` along the others."""
    axis, modes = normalize_axis_index(axis, call.ndim), per_axis("mode", mode, call.ndim)
    across = [_sum(call, a, [1, centre, 1], modes[a]) for a in range(call.ndim) if a != axis]
    return _filter(call, [_sum(call, axis, [-1, 0, 1], modes[axis]), *across])


def _mean(call: Context, axis: int, taps: int, mode: Any, origin: Any) -> Pass:
    before = cells_before(taps, origin)
    return Pass("mean", axis, taps, before, padding_mode(mode), call.cval, call.between)


def uniform(call: Context, size: Any, mode: Any, origin: Any, axes: Any) -> Filter:
    chosen = chosen_axes(axes, call.ndim)
    named = {"size": size, "mode": mode, "origin": origin}
    along = zip(chosen, *(per_axis(*item, len(chosen)) for item in named.items()), strict=True)
    return _filter(call, [_mean(call, a, int(n), *rest) for a, n, *rest in along if n > 1])


def uniform1d(call: Context, size: Any, mode: Any, origin: Any, axis: Any) -> Filter:
    axis = normalize_axis_index(axis, call.ndim)
    return _filter(call, [_mean(call, axis, window_size(size), mode, origin)])
