"""Loops compiled by Numba, if installed: filters, narrow layers, pooling, and their gradients.

A loop copies one tile at a time into cache, padded and converted, and sums its outputs in
registers, where NumPy needs a pass over memory for each term. All but the weight gradient keep the
reproducible order. From a problem down to the processor:

===========  ===============================================================
`walk`       what the lanes of a register are, and which outputs share loads
`plans`      the shapes of tiles and of the threads' blocks, by the `model`
`blocks`     a block's operands, for `convolution` and `pooling`
`schedules`  its tiles, and the form of each
`forms`      a form's `tables` of offsets, and those for its `staging`
`loops`      the arithmetic; `sides` has the copies, `vectors` the primitives
===========  ===============================================================
"""

from gpuconv._core.algorithm import Algorithm, Offer, require
from gpuconv._core.problem import Problem, Run

from . import convolution, jit, pooling
from .plans import plan

_SMALL_BYTES = 1 << 20
_COMPILING_SECONDS = 1.0
"""Counted against calls whose operands are smaller, so that they never wait for the compiler."""
_MANY_FILTERS = 32
_BESIDE_PRODUCTS, _BESIDE_COPIES = 1.15, 0.65
"""With many filters, BLAS takes its modelled time, and these loops a little more than theirs.

With few, the other algorithms are bound by their copies, and take 1.5 to 3 times that time.
"""


def _offers(problem: Problem, _: bool) -> list[Offer]:
    require(jit.available())
    wide = problem.filters >= _MANY_FILTERS and problem.kind != "grad_input"
    seconds = plan(problem).seconds * (_BESIDE_PRODUCTS if wide else _BESIDE_COPIES)
    return [Offer(seconds + _COMPILING_SECONDS * (problem.nbytes < _SMALL_BYTES))]


def _build(problem: Problem, _: None) -> Run:
    prepare = pooling.prepare if problem.pooling else convolution.prepare
    return prepare(problem, plan(problem))


ALGORITHM = Algorithm(_offers, _build)
