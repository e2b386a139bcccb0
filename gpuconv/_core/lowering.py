"""Complex problems as real ones, so that no algorithm on either device knows about them."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol

from .dtypes import DType, real_dtype
from .problem import Operands, Problem, Shape

_LARGEST_DOUBLED_WINDOW = 1 << 20
"""Terms of one output. It bounds scratch, and is part of the reproducible results' bits."""

_View = Callable[[Any], Any]
_Double = Callable[[Any, Any, int], None]


class Allocator(Protocol):
    def empty(self, shape: Shape, dtype: DType) -> Any: ...


class Device(Allocator, Protocol):
    """What lowering needs. NumPy does each step at once; a GPU program records it."""

    def copy(self, source: Any, target: Any, *, negate: bool = False, add: bool = False) -> None:
        """``target = source`` or ``target += source``, broadcast and cast. None is zero."""

    def run(self, problem: Problem, operands: Operands[Any]) -> None:
        """Run a real problem."""

    def derived(self, weight: Any, step: Hashable, make: Callable[[], Any]) -> Any:
        """``make()``, whose steps depend only on the weight. See `constants.derived`."""


def _factors(problem: Problem) -> tuple[str, str]:
    """The operands that are multiplied. Gradients conjugate the second."""
    if problem.kind == "grad_weight":
        return "y", "x"
    return "y" if problem.transposed else "x", "weight"


def _complex_factors(problem: Problem) -> list[str]:
    dtypes = problem.dtypes._asdict()
    return [r for r in _factors(problem) if dtypes[r] is not None and dtypes[r].kind == "c"]


def _as_channels(problem: Problem) -> bool:
    """Whether two complex factors are copied into doubled channels, or else used where they are."""
    window = (problem.filters if problem.transposed else problem.channels) * problem.taps
    small = problem.kind != "grad_weight" and window <= _LARGEST_DOUBLED_WINDOW
    return small and len(_complex_factors(problem)) == 2


def real_problem(problem: Problem) -> Problem:
    """The real problem that does a problem's work, in one run or several."""
    if problem.dtype.kind != "c":
        return problem
    real = problem.but(dtypes=problem.dtypes.map(real_dtype), conjugate=False)
    if not _as_channels(problem):
        return real
    return real.but(
        channels=2 * real.channels,
        filters=2 * real.filters,
        dtypes=real.dtypes.map(lambda _: real.dtype),
    )


def run_complex(
    problem: Problem,
    operands: Operands[Any],
    device: Device,
    view: _View = lambda _: None,
    double: _Double | None = None,
) -> None:
    """`view` gives an array's parts as channels, if the device would rather not copy them.

    `double` does the work of `_double_by_copies`, if the device has a quicker way.
    """
    if len(_complex_factors(problem)) < 2:
        _run_by_parts(problem, operands, device)
    elif _as_channels(problem):
        _run_as_channels(
            problem, operands, device, view, double or partial(_double_by_copies, device)
        )
    else:
        _run_four_products(problem, operands, device)


def part_of(array: Any, part: str) -> Any:
    """A view of the real or imaginary part, or None if there is none."""
    if array is not None and array.dtype.kind == "c":
        return getattr(array, part)
    return array if part == "real" else None


def _run_by_parts(problem: Problem, operands: Operands[Any], device: Device) -> None:
    """With at most one complex factor, real and imaginary parts never mix."""
    real, factors = real_problem(problem), _complex_factors(problem)
    for part in ("real", "imag"):
        result = part_of(getattr(operands, problem.result), part)
        bias = part_of(operands.bias, part)
        if part == "imag" and not factors:
            device.copy(None if bias is None else bias[(..., *[None] * problem.rank)], result)
            continue
        views = {role: part_of(getattr(operands, role), part) for role in factors}
        views |= {problem.result: result, "bias": bias}
        device.run(real.but(bias=None) if bias is None else real, operands._replace(**views))
        if part == "imag" and problem.conjugate and factors == [_factors(problem)[1]]:
            device.copy(result, result, negate=True)


def _run_four_products(problem: Problem, operands: Operands[Any], device: Device) -> None:
    """From views, for long sums: the only scratch has the result's size."""
    real, (first, second) = real_problem(problem), _factors(problem)
    term = device.empty(getattr(real.shapes, problem.result), real.dtype)

    def multiply(parts: tuple[str, str], result: Any, bias: Any = None) -> None:
        views = {
            role: getattr(getattr(operands, role), part)
            for role, part in zip((first, second), parts, strict=True)
        }
        views |= {problem.result: result, "bias": bias}
        device.run(real.but(bias=None) if bias is None else real, Operands.of(**views))

    for part, other in (("real", "imag"), ("imag", "real")):
        result = getattr(getattr(operands, problem.result), part)
        multiply((part, "real"), result, part_of(operands.bias, part))
        multiply((other, "imag"), term)
        # Two imaginary parts give a negative product, and conjugating negates the second of them.
        device.copy(term, result, negate=(part == "real") != problem.conjugate, add=True)


def _double_by_copies(device: Device, weight: Any, matrices: Any, negated_row: int) -> None:
    """Write each complex weight as ``[[re, im], [im, re]]``, with one row's `im` negated."""
    for row in (0, 1):
        device.copy(weight.real, matrices[:, row::2, row::2])
        device.copy(weight.imag, matrices[:, row::2, 1 - row :: 2], negate=row == negated_row)


def _run_as_channels(
    problem: Problem, operands: Operands[Any], device: Device, view: _View, double: _Double
) -> None:
    """Make each channel two, and each weight the matrix ``[[re, -im], [im, re]]``.

    The transpose of that matrix is the conjugate's, so the real input gradient is the complex one.
    """
    real = real_problem(problem)
    # A transposed convolution must not conjugate, so it starts from the conjugate's matrix.
    negated_row = 1 if problem.transposed and not problem.conjugate else 0

    def doubled_weight() -> Any:
        matrices = device.empty(real.shapes.weight, real.dtype)
        double(operands.weight, matrices, negated_row)
        return matrices

    weight = device.derived(operands.weight, ("doubled", negated_row, real.dtype), doubled_weight)
    bias = None
    if operands.bias is not None:
        bias = device.empty(real.shapes.bias, real.dtype)
        device.copy(part_of(operands.bias, "real"), bias[:, 0::2])
        device.copy(part_of(operands.bias, "imag"), bias[:, 1::2])

    source_role = _factors(problem)[0]
    source, result = getattr(operands, source_role), getattr(operands, problem.result)
    doubled_source, doubled_result = views = view(source), view(result)
    in_place = all(parts is not None and parts.dtype == real.dtype for parts in views)
    if not in_place:
        doubled_source, doubled_result = (
            empty_planes(device, getattr(real.shapes, role), real.dtype, problem.channels_last)
            for role in (source_role, problem.result)
        )
        device.copy(source.real, doubled_source[:, :, 0::2])
        device.copy(source.imag, doubled_source[:, :, 1::2])
    planes = {source_role: doubled_source, problem.result: doubled_result}
    device.run(real, Operands.of(weight=weight, bias=bias, **planes))
    if not in_place:
        device.copy(doubled_result[:, :, 0::2], result.real)
        device.copy(doubled_result[:, :, 1::2], result.imag)


def empty_planes(device: Allocator, shape: Shape, dtype: DType, channels_last: bool) -> Any:
    """Scratch of shape ``(N, G, C, *spatial)`` in either memory layout."""
    if not channels_last:
        return device.empty(shape, dtype)
    rank = len(shape) - 3
    stored = device.empty((shape[0], *shape[3:], *shape[1:3]), dtype)
    return stored.transpose(0, rank + 1, rank + 2, *range(1, rank + 1))
