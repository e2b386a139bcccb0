"""Seeded random calls of every function, through every algorithm, against the reference.

    python -m tests.campaign numpy --seed 0 --count 10000

Round `n` depends on ``seed + n`` alone, so a failure is repeated with its seed and ``--count 1``.
"""

import argparse
import random
import sys
import traceback
from collections import Counter
from math import prod

import pytest

from tests.support import reference
from tests.support.case import FUNCTIONS, Case, whole_numbers
from tests.support.checking import check_case, noting
from tests.support.devices import using
from tests.support.picks import at_random, by_model, for_large_problems

FLOATS = ("float32", "float16", "bfloat16", "float64")
WHOLES = ("uint8", "int8", "uint16", "int16", "int32", "uint32", "int64", "uint64", "bool")
COMPLEXES = ("complex64", "complex128")
MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")
NAMES = ("valid", "same", "full", "causal")
MAX_PRODUCTS = 3_000_000
RESIZES = 3
"""Sizes drawn for each layer. They mostly share its kernels, which cost more to build than run."""

# By rank. The longest windows are rare, so that most rounds stay small.
MAX_TAPS = {1: (5, 9, 300), 2: (3, 7, 33), 3: (3, 3, 7), 4: (2, 3, 3), 5: (2, 2, 3), 6: (2, 2, 2)}
MAX_SIZES = {1: (9, 300, 5000), 2: (6, 30, 150), 3: (4, 10, 36), 4: (7,), 5: (5,), 6: (4,)}


def _dtypes(rng, function):
    everything = FLOATS + WHOLES + (() if "max" in function or "min" in function else COMPLEXES)
    kind = rng.choice(["float32", "float32", "float", "float", "same", "mixed"])
    if kind == "mixed":
        return " ".join(rng.choice(everything) for _ in range(3))
    return rng.choice({"float32": FLOATS[:1], "float": FLOATS, "same": everything}[kind])


def _padding(rng, spans, pooling):
    form = rng.choice(["none", "name", "ints", "pairs"])
    if form in ("none", "name"):
        return 0 if form == "none" else rng.choice(NAMES)
    widths = [span - 1 if pooling else span + 2 for span in spans]
    if form == "ints":
        return [rng.randint(0, width) for width in widths]
    return [(rng.randint(-2, width), rng.randint(-2, width)) for width in widths]


def _channels(rng):
    """Groups, and channels and filters in a group."""
    few, many = rng.randint(1, 4), rng.choice([8, 16, 32, 64, rng.randint(5, 140)])
    other = rng.choice([8, 16, 32, 64, rng.randint(5, 140)])
    return rng.choice(
        [
            (1, 1, 1),
            (1, few, other),
            (1, many, few),
            (1, many, other),
            (many, 1, 1),
            (few, 1, rng.randint(1, 3)),
            (rng.randint(2, 9), few, rng.randint(1, 8)),
            (few, min(many, 24), min(other, 24)),
        ]
    )


def _any_layer(rng, function):
    rank = rng.choice([1, 1, 2, 2, 2, 2, 3, 3, 4, 5, 6])
    longest = rng.choice(MAX_TAPS[rank])
    taps = tuple(rng.randint(1, longest) for _ in range(rank))
    if rng.random() < 0.3:
        taps = (min(3, longest),) * rank
    stride, dilation = (
        [rng.randint(1, top) for _ in taps] for top in rng.choices([1, 1, 1, 2, 2, 5], k=2)
    )
    spans = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
    padding = _padding(rng, spans, "pool" in function)
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    groups, channels, filters = _channels(rng)
    window, dtypes = (groups * filters, channels, *taps), _dtypes(rng, function)
    real = "complex" not in dtypes

    if "pool" in function:
        window, channels = taps, 1
        options["ceil_mode"] = rng.random() < 0.3
    else:
        options["groups"] = groups
        options["activation"] = "relu" if real and rng.random() < 0.3 else None
    if function == "conv_transpose":
        channels = filters
        if not isinstance(padding, str):
            options["output_padding"] = [rng.randint(0, step) for step in stride]
    elif rng.random() < 0.4:
        options["padding_mode"] = rng.choices(MODES, k=rng.choice([1, rank]))
    if "avg" not in function and "pool" in function:
        options["return_indices"] = rng.random() < 0.5
    elif "avg" in function:
        options["count_include_pad"] = rng.random() < 0.5
        options["divisor_override"] = rng.choice([None, None, None, 1, -7])
    outs = FLOATS + WHOLES if real else COMPLEXES
    return Case(
        "random",
        function,
        (1, groups * channels, *spans),
        window,
        options,
        dtypes,
        layout=rng.choice(["first", "first", "last", "stored_last"]),
        precision=rng.choice(["full", "full", "full", "fast", "reproducible"]),
        bias="conv" in function and rng.random() < 0.5,
        out=rng.choice(outs) if rng.random() < 0.15 else None,
    ).with_function(function)


def _resized(rng, case, scale):
    largest = round(rng.choice(MAX_SIZES[len(case.axes)]) * scale ** (1 / len(case.axes)))
    sizes = [rng.randint(1, largest) for _ in case.axes]
    if case.function != "conv_transpose" and rng.random() < 0.9:
        sizes = [n + (a.taps - 1) * a.dilation for n, a in zip(sizes, case.axes, strict=True)]
    if rng.random() < 0.4:
        sizes[-1] += -sizes[-1] % 8  # Rows that are aligned for every dtype.
    batch = rng.choice([(1,), (1,), (), (2,), (3,), (2, 2), (rng.randint(4, 40),)])
    return case.but(shape=(prod(batch), case.shape[1], *sizes), batch=batch)


def _cost(case):
    planes = case.shape if case.function == "conv_transpose" else case.y_shape
    window = prod(case.window if case.pooling else case.window[1:])
    padded = prod(abs(a.before) + abs(a.size) + abs(a.after) for a in case.axes)
    cells = case.shape[0] * max(case.shape[1], case.y_shape[1]) * padded
    return max(prod(planes) * window, 20 * cells)


def random_cases(rng, scale):
    """One layer at several sizes. `scale` multiplies the most cells and products."""
    function = rng.choice(FUNCTIONS)
    while True:
        layer = _any_layer(rng, function)
        sized = [_resized(rng, layer, scale) for _ in range(RESIZES)]
        if cases := [case for case in sized if _cost(case) <= MAX_PRODUCTS * scale]:
            return cases


def is_valid(case):
    if any(axis.out < 1 or axis.size < 1 for axis in case.axes):
        return False
    mode = case.options.get("padding_mode", "zeros")
    return not case.pooling or reference.real_cells(case.axes, mode).all()


def check_or_refuse(case, device, seed=0, pick=by_model):
    """The algorithms that gave the right result. Impossible geometry must be refused."""
    if is_valid(case):
        return [name.partition(":")[0] for name in check_case(case, device, seed=seed, pick=pick)]
    forward = case.with_function(case.function.split("_grad")[0]).but(out=None, bias=False)
    with noting(repr(case)), pytest.raises(ValueError, match="padding"):
        forward.run(forward.operands(whole_numbers), device=device)
    return ["refused"]


def run_round(seed, device, scale=1):
    rng = random.Random(seed)
    large = for_large_problems if device == "cuda" else by_model
    cases, pick = random_cases(rng, scale), rng.choice([by_model, large, at_random(seed)])
    with noting(f"in the round with seed {seed}"):
        outcomes = [check_or_refuse(case, device, seed, pick) for case in cases]
    return [name for names in outcomes for name in ("cases", *names)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", help="numpy, gpu, simulator, or for example simulator:sm_75")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--scale", type=int, default=1, help="how many times larger arrays may be")
    arguments = parser.parse_args()
    counts, failed = Counter(), []
    with using(arguments.device) as device:
        for seed in range(arguments.seed, arguments.seed + arguments.count):
            try:
                counts.update(run_round(seed, device, arguments.scale))
            except (Exception, pytest.fail.Exception):
                traceback.print_exc(limit=-3)
                failed.append(seed)
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    print(f"{len(failed)} of {arguments.count} rounds failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
