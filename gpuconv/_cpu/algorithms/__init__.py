"""The NumPy path: which algorithms can run a problem, and the rewrites that they all share."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from gpuconv._core import algorithm, constants
from gpuconv._core.algorithm import Algorithm, Configuration, Offer, Unsupported, build_cheapest
from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array, DType
from gpuconv._core.ladder import as_circular_convolution, plain_problem, rung
from gpuconv._core.lowering import real_problem, run_complex
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._cpu import missing
from gpuconv._cpu.folding import fold_in_parts
from gpuconv._cpu.parts import run_in_parts
from gpuconv._cpu.results import fill_with_bias

from . import (
    compiled,
    direct,
    fourier,
    gather,
    gemm,
    interleaved,
    irregular,
    phases,
    scatter,
    toeplitz,
    winograd,
)
from .axes import on_axes, or_turned, with_axes, without_unit_axes
from .compiled import jit
from .pooling import broadcast, separable
from .pooling import direct as pooling

_PART_BYTES = 32 << 20
_FOLD_BYTES = 144 << 20
"""Parts should dwarf the window, so folding takes all that the algorithm's own scratch leaves."""


CpuAlgorithm = Algorithm[Problem, Run]


def _one_way(
    seconds: Callable[[Problem], float | None], prepare: Callable[[Problem], Run]
) -> CpuAlgorithm:
    """An algorithm with a single offer. `seconds` gives None for a problem that it cannot run."""

    def offers(problem: Problem, _: bool) -> list[Offer]:
        estimate = seconds(problem)
        return [] if estimate is None else [Offer(estimate)]

    return Algorithm(offers, lambda problem, _: prepare(problem))


def _with_phases(forward: CpuAlgorithm, for_phases: CpuAlgorithm | None = None) -> CpuAlgorithm:
    """Extend an algorithm for convolutions to input gradients."""
    inner = for_phases or forward

    def phase_seconds(part: Problem) -> float | None:
        return min((offer.seconds for offer in inner.offers(part, False)), default=None)

    def phase(part: Problem) -> Run:
        return build_cheapest([inner] if phase_seconds(part) else _CONVOLUTION.values(), part)

    def offers(problem: Problem, thorough: bool) -> Iterable[Offer]:
        if not problem.transposed:
            return forward.offers(problem, thorough)
        seconds = phases.seconds(problem, phase_seconds)
        return [] if seconds is None else [Offer(seconds)]

    def build(problem: Problem, variant: Any) -> Run:
        if problem.transposed:
            return phases.input_gradient(problem, phase)
        return forward.build(problem, variant)

    return Algorithm(offers, build)


def _whole_or_in_phases(whole: CpuAlgorithm) -> CpuAlgorithm:
    """For an algorithm that takes some input gradients as they are."""
    in_phases = _with_phases(whole)

    def offers(problem: Problem, thorough: bool) -> Iterable[Offer]:
        try:
            return [offer._replace(variant=whole) for offer in whole.offers(problem, thorough)]
        except Unsupported:
            found = in_phases.offers(problem, thorough)
            return [offer._replace(variant=in_phases) for offer in found]

    return Algorithm(offers, lambda problem, chosen: chosen.build(problem, None))


def _on_blas(banded: bool) -> CpuAlgorithm:
    """An input gradient may run its phases one by one, or interleaved in one convolution."""

    def matrices(flipped: bool) -> CpuAlgorithm:
        return Algorithm(
            lambda problem, thorough: gemm.offers(problem, banded, flipped, thorough),
            lambda problem, label: gemm.prepare(problem, banded, flipped, label),
        )

    one_by_one = _with_phases(matrices(False), matrices(True))

    def offers(problem: Problem, thorough: bool) -> Iterator[Offer]:
        yield from one_by_one.offers(problem, thorough)
        if problem.transposed and (seconds := interleaved.seconds(problem, banded)):
            yield Offer(seconds, "interleaved", "interleaved")

    def build(problem: Problem, variant: Any) -> Run:
        if variant != "interleaved":
            return one_by_one.build(problem, variant)
        return interleaved.prepare(problem, banded, cache(partial(one_by_one.build, problem, None)))

    return Algorithm(offers, build)


_GATHER = _one_way(gather.seconds, gather.prepare)
_CONVOLUTION: dict[str, CpuAlgorithm] = {
    "direct": _with_phases(_one_way(direct.seconds, direct.prepare)),
    "gather": _with_phases(_GATHER),
    "im2col": or_turned(_on_blas(banded=False)),
    "banded": or_turned(_on_blas(banded=True)),
    "scatter": _one_way(scatter.seconds, scatter.prepare),
    "toeplitz": _with_phases(_one_way(toeplitz.seconds, toeplitz.prepare)),
    "winograd": _with_phases(_one_way(winograd.seconds, winograd.prepare)),
    "fft": _with_phases(_one_way(fourier.seconds, fourier.prepare)),
}
_POOLING: dict[str, CpuAlgorithm] = {
    "direct": _one_way(pooling.seconds, pooling.prepare),
    "gather": _GATHER,
    "broadcast": _one_way(broadcast.seconds, broadcast.prepare),
    "separable": _one_way(separable.seconds, separable.prepare),
}
if jit.available():
    _CONVOLUTION["compiled"] = _whole_or_in_phases(compiled.ALGORITHM)
    _POOLING["compiled"] = compiled.ALGORITHM


def _best(problem: Problem) -> Run:
    return _prepare(problem, configurations(problem)[0]._replace(seconds=0))


_IRREGULAR = {"direct": _one_way(irregular.seconds, partial(irregular.prepare, plain=_best))}


def _table(problem: Problem) -> dict[str, CpuAlgorithm]:
    if problem.irregular:
        return _IRREGULAR
    return _POOLING if problem.pooling else _CONVOLUTION


@cached
def configurations(problem: Problem, thorough: bool = False) -> list[Configuration]:
    """Every way to run a problem, the cheapest first."""
    if problem.empty:
        return [Configuration("direct")]
    problem = with_axes(problem, without_unit_axes(problem))
    task, runs = plain_problem(problem), problem.flops / real_problem(problem).flops
    found = algorithm.configurations(_table(task), task, thorough)
    return [one._replace(seconds=one.seconds * runs) for one in found]


def prepare(problem: Problem, configuration: Configuration) -> Run:
    """A thread-safe function that runs the problem on NumPy views."""
    return np.errstate(all="ignore")(_prepare(problem, configuration._replace(seconds=0)))


def shortcut(problem: Problem, configuration: Configuration, shape: Shape) -> gather.Compute | None:
    """For a tiny problem, where making views and a result would take as long as the work."""
    plain = configuration.algorithm == "gather" and rung(problem) == "plain"
    return gather.computer(problem, shape) if plain and gather.seconds(problem) else None


@cached
def _prepare(problem: Problem, configuration: Configuration) -> Run:
    """A part of a problem may not suit the algorithm of the whole. Then it gets the best one."""
    if not problem.products:
        return lambda views: fill_with_bias(problem, getattr(views, problem.result), views.bias)
    if len(kept := without_unit_axes(problem)) < problem.rank:
        return on_axes(_prepare(with_axes(problem, kept), configuration), problem.rank, kept)
    host, table = _Host(configuration), _table(problem)
    match rung(problem):
        case "missing":
            return missing.prepare(problem, partial(_prepare, configuration=configuration), _best)
        case "complex":
            return lambda operands: run_in_parts(problem, operands, _PART_BYTES, host.run_complex)
        case "circular":
            return lambda operands: host.run(*as_circular_convolution(problem, operands))
        case "folded":
            return lambda operands: fold_in_parts(problem, operands, _FOLD_BYTES, host.run)
    try:
        return algorithm.build(table[configuration.algorithm], problem, configuration)
    except Unsupported:
        return build_cheapest(table.values(), problem)


class _Host:
    """The `lowering.Device` that does each step at once."""

    def __init__(self, configuration: Configuration) -> None:
        self._configuration = configuration

    def derived(self, weight: Array, step: Hashable, make: Callable[[], Array]) -> Array:
        return constants.derived(weight, step, make)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def copy(self, source: Any, target: Any, *, negate: bool = False, add: bool = False) -> None:
        source = 0 if source is None else source
        if add:
            (np.subtract if negate else np.add)(target, source, out=target)
        elif negate:  # In NumPy 2.4, `negative` misreads some strides.
            np.multiply(source, -1, out=target, dtype=target.dtype.type)
        else:
            target[...] = source

    def run(self, problem: Problem, operands: Operands[Any]) -> None:
        _prepare(problem, self._configuration)(operands)

    def run_complex(self, problem: Problem, operands: Operands[Any]) -> None:
        run_complex(problem, operands, self)
