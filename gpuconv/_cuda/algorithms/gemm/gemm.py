"""The GEMM algorithms, one for each kind of core, and which of the two kernels a layer takes."""

from collections.abc import Callable
from math import prod

from gpuconv._core.algorithm import Algorithm, Offer, require
from gpuconv._core.problem import Problem
from gpuconv._cuda.algorithms.task import GpuAlgorithm, Task
from gpuconv._cuda.model import Card

from . import cores, halo, taps
from .cores import Core
from .layers import sweeps

_SPARSE = 3
"""Places in a transposed halo's weight for each real one, beyond which long sums go by phases."""
_LONG_SUM = 128
"""Terms that take longer to multiply than their result takes to store."""


def _suits_halo(problem: Problem) -> bool:
    """Unless it is mostly zeros, or has nothing to share, a halo beats gathering tap by tap."""
    if not taps.accepts(problem):
        return True
    along = sweeps(problem)
    window, upsampling = prod(s.axis.taps for s in along), prod(s.upsampling for s in along)
    sparse = window * upsampling > _SPARSE * problem.taps and window * problem.filters >= _LONG_SUM
    return not sparse and problem.channels * problem.filters * upsampling >= 4


def _can_halo(problem: Problem, core: Core, card: Card) -> bool:
    return problem.kind != "grad_weight" and core.name != "wgmma" and halo.fits(problem, core, card)


def takes_halo(algorithm: str, problem: Problem, card: Card) -> bool:
    """Whether an algorithm's menu is of ``halo.cu``, rather than ``gemm.cu``."""
    return _can_halo(problem, _CORES[algorithm](problem, card), card) and _suits_halo(problem)


def _algorithm(choose_core: Callable[[Problem, Card], Core]) -> GpuAlgorithm:
    def offers(task: Task, thorough: bool) -> list[Offer]:
        program, problem, _ = task
        require(not problem.pooling and not problem.empty and problem.precision != "reproducible")
        core, found = choose_core(problem, program.card), []
        if (thorough or _suits_halo(problem)) and _can_halo(problem, core, program.card):
            found += halo.offers(task, core, thorough)
        if taps.accepts(problem) and (thorough or not found):
            found += taps.offers(task, core, thorough)
        return found

    def build(task: Task, variant: halo.Variant | taps.Variant) -> None:
        if isinstance(variant, halo.Variant):
            halo.record(task, variant)
        else:
            taps.record(task, variant)

    return Algorithm(offers, build)


_CORES = {"gemm": cores.fma, "mma": cores.mma, "tf32x3": cores.tf32x3, "wgmma": cores.wgmma}
ALGORITHMS = {name: _algorithm(choose_core) for name, choose_core in _CORES.items()}
