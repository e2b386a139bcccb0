"""The structs of ``passes.cuh``, by the same names. Their fields are explained there."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gpuconv._core.chain.arithmetic import Cells, TypedPass
from gpuconv._core.dtypes import FLOAT32
from gpuconv._core.passes import Pass as Window
from gpuconv._core.passes import slack
from gpuconv._cuda.runtime.compiler import literal


class Rounding(NamedTuple):
    narrow: bool = False
    truncate: bool = False
    relative: float = 0.0
    least: float = 0.0
    most: float = 0.0
    negative: bool = True
    fraction: int = 0


class Pass(NamedTuple):
    """By default, one that leaves the cells as they are."""

    reduce: str = "Reduce::max"
    taps: int = 1
    before: int = 0
    numbers: int = 0
    scale: float = 1.0
    rounding: Rounding = Rounding()


class Branch(NamedTuple):
    reads: str
    z: Pass
    y: Pass
    x: Pass


class Halo(NamedTuple):
    before: int = 0
    after: int = 0


class Run(NamedTuple):
    offset: int
    height: int


class Piece(NamedTuple):
    z: int
    y: int
    x: int
    stages: int


def listed(kind: str, items: Iterable[Any]) -> str:
    """A `List` of items of this C++ type."""
    literals = [literal(item) for item in items]
    return f"List<{kind}, {len(literals)}>{{{{{', '.join(literals)}}}}}"


def with_slack(taps: int, cells: Cells) -> Rounding:
    """The truncation of sums over so many taps, without the steps that their range makes idle."""
    relative, least, most = allowance = slack(taps)
    relative = 0.0 if allowance.is_least(cells.largest) else relative
    return Rounding(False, True, relative, least, most, negative=cells.low < 0)


def rounding(step: TypedPass) -> Rounding:
    if step.rounding == "slack":
        assert isinstance(step.window, Window)
        return with_slack(step.window.taps, step.result)
    # A launch may compute in a wider dtype than this one pass asks for.
    truncate = step.rounding == "truncate"
    narrow = step.result.dtype == FLOAT32 and not truncate
    return Rounding(narrow, truncate, negative=step.result.low < 0)
