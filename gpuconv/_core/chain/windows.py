"""Sliding windows as cell-by-cell operations on shifted slices of one flat buffer.

The next cell along any axis is a fixed number of cells further on in the buffer, so each operation
is one long contiguous loop. It also runs through the padding at the end of each row; what it
computes there is never read. Every result is shorter than its source by the window's span.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ..geometry import power_of_two
from ..passes import Footprint, Pass
from ..problem import Shape
from .arithmetic import PYTHON_INT, TypedPass
from .tape import Tape


class _Reduction:
    """Terms of one length, combined as they come. The first is not copied."""

    def __init__(self, tape: Tape, ufunc: str, length: int) -> None:
        self.tape, self.ufunc, self.length = tape, ufunc, length
        self.total: Any = None
        self._owned = False

    def add(self, buffer: Any, start: int, *live: Any) -> None:
        term = buffer[start : start + self.length]
        if self.total is None:
            self.total = term
            return
        total = self.total
        if not self._owned:
            self.total = self.tape.spare(self.length, term.dtype, total, term, *live)
            self._owned = True
        self.tape.apply(self.ufunc, total, term, out=self.total)


def slide(
    tape: Tape, cells: Any, step: TypedPass, steps: Shape, omit_nan: bool, reproducible: bool
) -> Any:
    """A pass's result before its rounding. It may overwrite `cells`."""
    window = step.window
    if window.op in ("max", "min"):
        ufunc = f"f{window.op}" if omit_nan else f"{window.op}imum"
        if isinstance(window, Footprint):
            return _footprint(tape, cells, window, steps, ufunc)
        return _lengthened(tape, ufunc, cells, steps[window.axis], 1, window.taps)
    assert isinstance(window, Pass)
    apart = steps[window.axis]
    if window.op == "sum":
        return _weighted(tape, cells, apart, window.weights, step, reproducible)

    divisor: float = window.taps
    if reproducible:
        sums = _weighted(tape, cells, apart, [1] * window.taps, step, reproducible)
    else:
        if not step.source.whole:  # The mean of the largest floats is finite, but not their sum.
            divisor /= power_of_two(window.taps)
            tape.apply("multiply", cells, 1 / power_of_two(window.taps), out=cells)
        sums = _box(tape, cells, apart, window.taps)
    tape.apply("divide", sums, divisor, out=sums)
    return sums


def _doubled(tape: Tape, ufunc: str, cells: Any, shift: int, *live: Any) -> Any:
    """Each cell combined with the one that is `shift` further on."""
    out = tape.spare(len(cells) - shift, cells.dtype, cells, *live)
    tape.apply(ufunc, cells[: len(out)], cells[shift:], out=out)
    return out


def _lengthened(
    tape: Tape, ufunc: str, cells: Any, apart: int, taps: int, wanted: int, *live: Any
) -> Any:
    """Extremes over `wanted` taps, from those over `taps`. Windows that overlap do no harm."""
    while taps < wanted:
        shift = min(taps, wanted - taps)
        cells = _doubled(tape, ufunc, cells, shift * apart, *live)
        taps += shift
    return cells


def _box(tape: Tape, cells: Any, apart: int, taps: int) -> Any:
    """Sums over `taps`, from those over the powers of two that add up to it."""
    sums = _Reduction(tape, "add", len(cells) - (taps - 1) * apart)
    for bit in range(taps.bit_length()):
        width = 1 << bit
        if width > 1:
            cells = _doubled(tape, "add", cells, width // 2 * apart, sums.total)
        if taps & width:
            covered = taps % width  # By the narrower sums.
            sums.add(cells, covered * apart)
    return sums.total


def _weighted(
    tape: Tape, cells: Any, apart: int, weights: Sequence[float], step: TypedPass, from_zero: bool
) -> Any:
    """A weighted sum, tap by tap. With `from_zero` it starts at +0 and keeps the taps' order."""
    length = len(cells) - (len(weights) - 1) * apart
    total = tape.spare(length, cells.dtype, cells)
    product = tape.spare(length, cells.dtype, cells, total)
    so_far: Any = 0 if from_zero else None
    terms = [(weight, cells[tap * apart :][:length]) for tap, weight in enumerate(weights)]
    if step.source.whole and step.result.whole:
        terms = [(weight, term) for weight, term in terms if weight] or terms
    if not from_zero:
        terms.sort(key=lambda term: term[0] != 1)  # A first weight of 1 needs no operation.
    for weight, term in terms:
        if weight == -1 and so_far is not None:
            tape.apply("subtract", so_far, term, out=total)
            so_far = total
            continue
        if weight != 1:
            factor = int(weight) if cells.dtype == PYTHON_INT else weight
            target = total if so_far is None else product
            tape.apply("multiply", term, factor, out=target)
            term = target
        if so_far is not None:
            tape.apply("add", so_far, term, out=total)
        so_far = term if so_far is None else total
    return so_far


def _footprint(tape: Tape, cells: Any, window: Footprint, steps: Shape, ufunc: str) -> Any:
    """One operation for each run, on extremes that are lengthened to suit the runs in turn.

    So a disk costs its diameter. Runs of one height are compared before it is added.
    """

    def offset(index: Iterable[int]) -> int:
        return sum(at * step for at, step in zip(index, steps, strict=True))

    by_height = defaultdict(list)
    for run in window.runs:
        by_height[run.height].append((run.length, offset(run.start)))
    length = len(cells) - offset(taps - 1 for taps in window.shape)
    overall = _Reduction(tape, ufunc, length)
    for height, runs in by_height.items():
        level, lines, taps = _Reduction(tape, ufunc, length), cells, 1
        kept = (cells, overall.total) if len(by_height) > 1 else ()
        for wanted, start in sorted(runs):
            live = (*kept, level.total)
            lines = _lengthened(tape, ufunc, lines, steps[window.axis], taps, wanted, *live)
            level.add(lines, start, *kept)
            taps = wanted
        raised = level.total
        if height:
            raised = tape.spare(length, cells.dtype, level.total, *kept)
            tape.apply("add", level.total, height, out=raised)
        overall.add(raised, 0, cells)
    return overall.total
