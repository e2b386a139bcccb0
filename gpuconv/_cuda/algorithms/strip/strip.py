"""A strip of outputs for each thread: ``strip.cu``."""

from collections.abc import Iterator
from math import gcd, prod

from gpuconv._core.algorithm import Algorithm, Offer, configurations, require
from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import Axis, ceil_div
from gpuconv._core.problem import Problem, Shape
from gpuconv._cuda.algorithms import copy, params, views
from gpuconv._cuda.algorithms.combine import Pass, passes, record_passes
from gpuconv._cuda.algorithms.slide import slide
from gpuconv._cuda.algorithms.task import GpuAlgorithm, Task
from gpuconv._cuda.model import LAUNCH_SECONDS, STRIP, Card
from gpuconv._cuda.runtime.program import NARROW, Program
from gpuconv._cuda.runtime.tensor import Tensor

from . import shapes
from .shapes import THREADS, Layer, Strip

_MOST_TAPS = 128
_LARGE, _MEDIUM, _SMALL, _SIGNAL = (48, 144, 144), (24, 56, 56), (7, 7, 7), (1, 1024)
_ROWS = 16, 1024
"""The extents of the results that the menu is drawn up for."""
_PACKED_GROUPS = 8
"""From so many adjacent groups on, a warp reads too many weights to take them where they are."""


def _arranged(task: Task) -> Task:
    problem, operands = task.problem, task.operands
    channels = problem.filters if problem.transposed else problem.channels
    require(channels == 1 and problem.taps <= _MOST_TAPS and not problem.empty)
    require(problem.kind != "grad_weight")
    problem, operands = views.simplified(problem, operands)
    if problem.rank == 1:
        problem, operands = views.with_one_row(problem, operands)
        if not params.stored_last(operands.x) and not operands.indices:
            problem, operands = views.samples_as_rows(problem, operands)
    require(problem.rank <= 3 and all(_fits(axis, problem.transposed) for axis in problem.axes))
    return Task(task.program, problem, operands)


def _fits(axis: Axis, transposed: bool) -> bool:
    if transposed:
        return params.real_size(axis) == axis.size
    return axis.mode == "zeros" or max(axis.before, axis.end - axis.size) < axis.size


def _layer(step: Pass, card: Card) -> Layer:
    problem = step.problem
    axes = (views.still(1), *problem.axes)[-3:]
    z, y, x = (slide(axis, problem.transposed, 1)[0]._replace(shift=0) for axis in axes)
    adjacent = problem.groups if params.stored_last(step.target) else 1
    widest = gcd(adjacent, 16 // step.source.dtype.itemsize)
    arrays = filter(None, (step.source, step.result, step.winners))
    aligned = all(a.vector(1) >= min(widest, 16 // a.dtype.itemsize) for a in arrays)
    sizes = step.source.dtype.itemsize, step.target.dtype.itemsize
    return Layer(
        card,
        step.op,
        (z, y, x),
        problem.maps_padding,
        step.sums,
        *sizes,
        adjacent,
        widest if aligned else 1,
    )


def _menu(step: Pass, card: Card) -> tuple[Strip, ...]:
    """Two shapes at most, and one where a layer has other kernels to compile as well."""
    layer, problem = _layer(step, card), step.problem
    if problem.axes[-2] == views.still(1) and layer.adjacent_groups > 1:
        return shapes.menu(layer, (_SIGNAL,))
    alone = step.op not in ("argmax", "route") and layer.adjacent_groups == 1
    large = _ROWS if problem.rank == 2 and views.is_still(problem.axes[0]) else _LARGE
    typical = (large, _SMALL) if alone else (_MEDIUM,)
    return shapes.menu(layer, tuple(extents[-problem.rank :] for extents in typical))


def _offers(task: Task, thorough: bool) -> Iterator[Offer]:
    """Of two passes, the first takes its menu's shape and the offers differ in the second."""
    *first, last = steps = passes(_arranged(task))
    card = task.program.card
    earlier = [strip for step in first for strip in _menu(step, card)]
    require(len(earlier) == len(first))
    for strip in shapes.strips(_layer(last, card)) if thorough else _menu(last, card):
        chosen = [*earlier, strip]
        seconds = sum(_seconds(*pair, card) for pair in zip(steps, chosen, strict=True))
        yield Offer(seconds + LAUNCH_SECONDS * _packs(last, strip), strip.label, chosen)


def suits(task: Task) -> bool:
    """Whether this algorithm has a menu for a task."""
    return any(configurations({"strip": ALGORITHM}, task))


def _record(task: Task, chosen: list[Strip]) -> None:
    each = iter(chosen)
    record_passes(*_arranged(task), lambda program, step: _launch(program, step, next(each)))


ALGORITHM: GpuAlgorithm = Algorithm(_offers, _record)


def _starts(problem: Problem) -> tuple[list[int], list[int]]:
    """How far the first strip starts before the outputs do, and its window before the source."""
    found = [slide(axis, problem.transposed, 1) for axis in problem.axes]
    return [one.shift for one, _ in found], [lead for _, lead in found]


def _counts(step: Pass, strip: Strip) -> Shape:
    """Strips along each axis of the result, its first three included."""
    samples, groups, filters, *extents = step.target.shape
    skewed = tuple(map(sum, zip(extents, _starts(step.problem)[0], strict=True)))
    return samples, groups // strip.groups, filters, *strip.counts(skewed)


def _seconds(step: Pass, strip: Strip, card: Card) -> float:
    if max(step.source.size, step.target.size) >= NARROW:
        strip = strip._replace(instructions=strip.instructions * STRIP.wide_indices)
    return strip.seconds(card, ceil_div(prod(_counts(step, strip)), THREADS), step.nbytes)


def _known_step(tensor: Tensor | None) -> int:
    """The stride along x if it is that of a dense array, whatever its size, or else 0."""
    if tensor is None:
        return 0
    dense = prod(tensor.shape[1:3]) if params.stored_last(tensor) else 1
    return dense if tensor.shape[-1] == 1 or tensor.steps[-1] == dense else 0


def _packs(step: Pass, strip: Strip) -> bool:
    many = step.problem.groups >= _PACKED_GROUPS and params.stored_last(step.target)
    return step.weight is not None and (many or strip.groups > 1)


def _packed(program: Program, weight: Tensor, sums: DType) -> Tensor:
    """With groups side by side, as the threads are."""
    axes = len(weight.shape)
    with program.derived_from(weight):
        stored = program.empty((*weight.shape[2:], *weight.shape[:2]), sums)
        packed = stored.transpose(axes - 2, axes - 1, *range(axes - 2))
        copy.record(program, weight, packed)
    return packed


def _launch(program: Program, step: Pass, strip: Strip) -> None:
    problem, card, weight, counts = step.problem, program.card, step.weight, _counts(step, strip)
    if weight and _packs(step, strip):
        weight = _packed(program, weight, step.sums)
    (skews, leads), x = _starts(problem), strip.slides[-1]
    weight_steps = params.strides(weight, problem.rank)[3:]
    program.launch(
        "strip",
        {
            **step.constants(),
            **dict(zip("ZYX", strip.slides, strict=True)),
            "GROUPS": strip.groups,
            "RESIDENT": strip.resident,
            "SOURCE_STEP": _known_step(step.source),
            "RESULT_STEP": _known_step(step.result),
            **{f"WEIGHT_{a}_STEP": n for a, n in zip("ZYX", (0, *weight_steps)[-3:], strict=True)},
            "WINNER_STEP": _known_step(step.winners),
            "Weight": weight.dtype if weight else step.sums,
            "Bias": step.bias.dtype if step.bias else problem.dtype,
            "BIAS_OR_RELU": bool(step.bias) or problem.relu,
            "ANY_ORDER": problem.precision != "reproducible",
        },
        [step.source, weight, step.bias, step.result, step.winners],
        {
            "convolution": params.convolution(problem, step.source, weight),
            "pooling": params.pooling(problem, step.winners),
            "epilogue": params.epilogue(step.bias, problem.relu),
            "numbering": params.numbering_of(counts, params.stored_last(step.target)),
            "skews": skews,
            "leads": leads,
            "result_strides": params.strides(step.result, problem.rank),
            "extents": step.target.shape[3:],
        },
        blocks=ceil_div(prod(counts), THREADS),
        threads=THREADS,
        seconds=_seconds(step, strip, card),
        contract=problem.precision != "reproducible",
        extent=max(abs(t.steps[-1]) for t in (step.source, step.target))
        * max(x.window(), x.outputs),
    )
