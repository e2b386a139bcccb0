"""What a result may be under each precision, and the check of every algorithm against that."""

from contextlib import contextmanager
from functools import partial

import numpy as np

from gpuconv._cuda.selfcheck import TENSOR_CORES
from tests.simulator.machine import Machine
from tests.support import reference
from tests.support.case import dtype_named, real_numbers, whole_numbers
from tests.support.picks import by_model

FAST_ERROR = {4: 2.0**-10, 8: 2.0**-40}
"""By the bytes of a sum, as a share of the largest product or sum of absolute products. TF32 sets
float32's: it rounds each factor by up to 2**-11."""


class Expected:
    """The interval in which each cell of a case's result must lie.

    The one rounding, from a sum to the dtype of the result, never reorders numbers. So it is
    applied to both ends.
    With `exact`, a sum must not round at all while its absolute products fit the mantissa.
    """

    def __init__(self, case, operands, exact=False):
        values, *self.indices = case.reference(operands)
        dtype = reference.result_dtype(case.function, *(a.dtype for a in operands.values()))
        self.dtype = dtype if case.out is None else dtype_named(case.out)
        self.values = values
        with np.errstate(all="ignore"):
            if dtype.kind in "biu" or case.function in reference.SELECTING:
                ends = values, values
            else:
                error = _allowed_error(case, operands, values, reference.sum_dtype(dtype), exact)
                error = error * (1 + 1j) if dtype.kind == "c" else error
                ends = (
                    e.astype(reference.sum_dtype(dtype)) for e in (values - error, values + error)
                )
            summed = reference.sum_dtype(dtype)
            self.low, self.high = (reference.cast(end.astype(summed), self.dtype) for end in ends)

    def check(self, results):
        result, *indices = results
        assert (result.shape, result.dtype) == (self.values.shape, self.dtype), (
            f"got {result.shape} {result.dtype}, expected {self.values.shape} {self.dtype}"
        )
        right = np.ones(result.shape, bool)
        for part in (np.real, np.imag) if self.dtype.kind == "c" else (np.asarray,):
            got, low, high = (part(_comparable(a)) for a in (result, self.low, self.high))
            right &= ((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(low))
        assert right.all(), _differences(~right, result, self.values)
        for got, expected in zip(indices, self.indices, strict=True):
            assert got.dtype == np.int64, f"the indices are {got.dtype}"
            assert np.array_equal(got, expected), _differences(got != expected, got, expected)


def _comparable(array):
    return array.astype(np.float32) if reference.is_half(array.dtype) else array


def _allowed_error(case, operands, values, dtype, exact):
    options = {name: value for name, value in case.options.items() if name != "activation"}

    def total(of):
        chooser = "x" if "max_pool_grad" in case.function else None
        arrays = {n: a if n == chooser else of(a.astype(complex)) for n, a in operands.items()}
        return np.abs(case.but(options=options).reference(arrays)[0])

    magnitude, facts = np.nan_to_num(total(np.abs), posinf=0), np.finfo(dtype)
    terms = np.prod(case.window) if case.pooling else total(lambda array: np.ones(array.shape))
    if "adaptive" in case.function:
        ratios = np.divide(case.shape[2:], case.window)
        terms = np.prod(np.maximum(ratios, 1 / ratios) + 1)
    if case.options.get("nan_policy") == "omit":
        terms = 4 * np.nan_to_num(terms) + 16  # It is a product of three sums.
    # Independent roundings grow as the root of their number. The worst case, which grows as the
    # number itself, is so wide that it would pass TF32.
    error = (4 + np.sqrt(terms) / 2) * float(facts.eps) * magnitude
    error = error + (terms + 1) * float(facts.smallest_subnormal) * (magnitude > 0)
    if case.precision == "fast":
        # A transform mixes in all of both factors, even if no window holds their large cells.
        factors = (np.abs(array.astype(complex)) for array in list(operands.values())[:2])
        product = np.prod([f.max(initial=0, where=np.isfinite(f)) for f in factors])
        error = error + FAST_ERROR[facts.dtype.itemsize] * magnitude.max(initial=product)
    elif exact and case.function.endswith("avg_pool"):
        error = np.where(values == np.rint(values), 0, error)
    elif exact and "avg_pool_grad" not in case.function:
        error = np.where(magnitude <= 2 ** (facts.nmant + 1), 0, error)
    return error


def _differences(wrong, got, expected):
    cells = np.argwhere(wrong)
    first = [f"{c.tolist()} is {got[*c]!s}, not {expected[*c]!s}" for c in cells[:4]]
    box = f"{cells.min(axis=0).tolist()} to {cells.max(axis=0).tolist()}"
    return f"{len(cells)} of {wrong.shape} cells are wrong, from {box}: {'; '.join(first)}"


def assert_same_bits(results, others):
    """Zeros must agree in sign. NaNs may differ in payload."""
    for got, expected in zip(results, others, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        bits = [np.ascontiguousarray(array)[..., None].view(np.uint8) for array in (got, expected)]
        wrong = (bits[0] != bits[1]).any(axis=-1) & ~(np.isnan(got) & np.isnan(expected))
        assert not wrong.any(), f"bits differ: {_differences(wrong, got, expected)}"


@contextmanager
def noting(note):
    """Add a line to whatever is raised."""
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def _affordable(plan):
    """Every candidate, but on the simulator no tensor cores for a large layer of lone channels.

    They would fill a thousandth of each tile there, and simulating the rest takes many seconds.
    Small layers of that kind, and a real GPU, still run them.
    """
    problem = plan.problem
    wasteful = problem.channels * problem.filters <= 3 and problem.products > 50_000
    left_out = TENSOR_CORES if wasteful and Machine.active else ()
    return [name for name in plan.candidates if name not in left_out]


def check_algorithms(case, device, trials, only=None, pick=by_model, **keywords):
    """Run each `(label, operands, exact)` through every candidate, and return their names.

    `pick` is from `picks`, and `keywords` go to `Case.call`. Trials alternate within an algorithm,
    so that recycled memory never holds the right answer.
    """
    expected = [Expected(case, operands, exact) for _, operands, exact in trials]
    pinned = case.precision == "reproducible" or case.function in reference.SELECTING
    on_cpu = [case.run(operands, device="cpu") if pinned else None for _, operands, _ in trials]
    explain = partial(case.explain, trials[0][1], device=device, **keywords)
    plan = explain()
    only = _affordable(plan) if only is None else only
    algorithms = pick(explain, [name for name in plan.candidates if name in only])
    failures = []
    for algorithm in algorithms:
        for (label, operands, _), wanted, bits in zip(trials, expected, on_cpu, strict=True):
            where = f"{algorithm!r} on {device}, {label}"
            with noting(f"in {where}: {case!r}"):
                results = case.run(operands, device=device, algorithm=algorithm, **keywords)
            try:
                wanted.check(results)
                if pinned:
                    assert_same_bits(results, bits)
            except AssertionError as error:
                failures.append(f"{where}: {error}")
    assert not failures, "\n".join([*failures, repr(case)])
    return algorithms


def check_case(case, device, only=None, seed=0, **keywords):
    """Exact on small whole numbers, and within each cell's bound on random reals."""
    trials = [
        ("whole numbers", case.operands(whole_numbers, seed), True),
        ("real numbers", case.operands(real_numbers, seed), False),
    ]
    return check_algorithms(case, device, trials, only, **keywords)
