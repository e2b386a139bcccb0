"""The GEMM algorithms, one for each kind of core, and which of the kernels a layer takes."""

from collections.abc import Callable
from math import prod

from gpuconv._core.algorithm import Algorithm, Offer, require
from gpuconv._core.problem import Problem
from gpuconv._cuda.algorithms.task import GpuAlgorithm, Task
from gpuconv._cuda.model import GEMM, L2_BYTES_PER_CLOCK, Card

from . import cores, halo, taps
from .cores import Core
from .forms import is_pointwise
from .layers import gemm_axes
from .wgrad import wgrad

_FEW_COLUMNS = 32
"""Those of the narrowest tile of ``gemm.cu``."""
_ONE_BLOCK = 128
"""Columns up to which ``halo.cu`` stages each cell only once."""
_NEAR_SPAN = 7
"""Up to here, the dilated taps of a weight gradient share enough of a halo."""
_MANY_CHANNELS = 512
"""From here on, ``wgrad.cu`` would gather each cell for eight blocks or more."""


def _suits_halo(problem: Problem, core: Core, card: Card) -> bool:
    """Unless it has nothing to share, or is mostly zeros, a halo beats gathering tap by tap."""
    if not taps.accepts(problem):
        return True
    along = gemm_axes(problem)
    window, upsampling = prod(s.axis.taps for s in along), prod(s.upsampling for s in along)
    if problem.channels * problem.filters * upsampling < 4:
        return False
    if problem.taps == upsampling == 1 and core.factor == problem.dtype and not core.tf32x3:
        # One tap shares nothing. If the data needs no packing, copying it in the background wins.
        channels, columns = problem.channels, problem.filters
        if problem.transposed:
            channels, columns = columns, channels
        if problem.channels_last:
            return channels % core.chunk > 0 or columns < _FEW_COLUMNS
        return not is_pointwise(problem) or problem.groups > 1 or columns <= _ONE_BLOCK
    # In clocks for each cell of a transposed result. Stride phases multiply no zeros, but each
    # writes only a part of a channels-first sector.
    with_zeros = window * problem.filters / core.rate
    without = problem.taps / upsampling * problem.filters / core.rate
    sectors = 0 if problem.channels_last else min(along[-1].upsampling * problem.dtype.itemsize, 32)
    scattering = GEMM.phased_stores * sectors / L2_BYTES_PER_CLOCK
    return with_zeros <= GEMM.tap_by_tap * without + scattering


def _suits_both(problem: Problem, core: Core, card: Card) -> bool:
    """Whether ``gemm.cu`` reads a layer in place only if its images are a whole number of chunks.

    At other sizes, gathering the halo beats packing the source.
    """
    by_pixels = is_pointwise(problem) and not problem.channels_last
    return by_pixels and not _suits_halo(problem, core, card) and halo.fits(problem, core, card)


def _forward_offers(task: Task, core: Core, thorough: bool) -> list[Offer]:
    """Of a convolution or an input gradient."""
    problem, card, found = task.problem, task.program.card, []
    if not thorough and _suits_both(problem, core, card):  # Each has three of the six kernels.
        packs_source, _ = taps.packs(task, core)
        if packs_source:
            return halo.offers(task, core, False, kernels=3)
        return taps.offers(task, core, False, may_split=False)
    if (thorough or _suits_halo(problem, core, card)) and halo.fits(problem, core, card):
        found += halo.offers(task, core, thorough)
    if taps.accepts(problem) and (thorough or not found):
        found += taps.offers(task, core, thorough)
    return found


def _suits_wgrad(problem: Problem, core: Core) -> bool:
    """Unless taps share little, channels fill little, or packing them pays."""
    far_taps = any(axis.dilation > 1 and axis.span > _NEAR_SPAN for axis in problem.axes)
    if core.factor.itemsize == 4:  # ``gemm.cu`` rounds its channels up to 4, not to 8.
        return not far_taps and problem.channels > core.chunk
    wide = min(problem.channels, problem.filters) >= _MANY_CHANNELS
    return not far_taps and (problem.channels_last or not wide)


def _weight_gradient_offers(task: Task, core: Core, thorough: bool) -> list[Offer]:
    """``gemm.cu`` is a rival only where it needs no packing, so that a layer has few kernels."""
    found = []
    if wgrad.accepts(core) and (thorough or _suits_wgrad(task.problem, core)):
        found += wgrad.offers(task, core, thorough)
    if thorough or not found or not any(taps.packs(task, core)):
        found += taps.offers(task, core, thorough)
    return found


def kernels(algorithm: str, problem: Problem, card: Card) -> tuple[str, ...]:
    """Those that an algorithm's menu may have for a problem."""
    core = _CORES[algorithm](problem, card)
    if problem.kind == "grad_weight":
        return ("wgrad", "gemm") if wgrad.accepts(core) else ("gemm",)
    if _suits_both(problem, core, card):
        return "halo", "gemm"
    on_halo = halo.fits(problem, core, card) and _suits_halo(problem, core, card)
    return ("halo",) if on_halo else ("gemm",)


def record_trial(algorithm: str, task: Task, kernel: str) -> None:
    """The cheapest on the menu of one kernel, whichever the layer would take."""
    core = _CORES[algorithm](task.problem, task.program.card)
    module = {"halo": halo, "wgrad": wgrad, "gemm": taps}[kernel]
    _build(task, min(module.offers(task, core, False), key=lambda offer: offer.seconds).variant)


def _build(task: Task, variant: halo.Variant | wgrad.Variant | taps.Variant) -> None:
    if isinstance(variant, halo.Variant):
        halo.record(task, variant)
    elif isinstance(variant, wgrad.Variant):
        wgrad.record(task, variant)
    else:
        taps.record(task, variant)


def _algorithm(choose_core: Callable[[Problem, Card], Core]) -> GpuAlgorithm:
    def offers(task: Task, thorough: bool) -> list[Offer]:
        program, problem, _ = task
        require(not problem.pooling and not problem.empty and problem.precision != "reproducible")
        listing = _weight_gradient_offers if problem.kind == "grad_weight" else _forward_offers
        return listing(task, choose_core(problem, program.card), thorough)

    return Algorithm(offers, _build)


_CORES = {"gemm": cores.fma, "mma": cores.mma, "tf32x3": cores.tf32x3, "wgmma": cores.wgmma}
ALGORITHMS = {name: _algorithm(choose_core) for name, choose_core in _CORES.items()}
