"""A slice of the random campaign, and small geometry searched and shrunk by Hypothesis."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.campaign import MODES, NAMES, check_or_refuse, run_round
from tests.support.case import FUNCTIONS, Case
from tests.support.devices import GPU, NUMPY, SLOW_GPU, SLOW_SIMULATOR, on, using

ROUNDS = {"cpu": 60, "cuda": 4}
EXAMPLES = {"numpy": 100, "simulator": 6, "gpu": 6}
"""For each test. On a GPU, most of them compile kernels."""


@on(NUMPY, SLOW_SIMULATOR, SLOW_GPU)
@pytest.mark.parametrize("part", range(5))
def test_campaign(device, part):
    for seed in range(part * ROUNDS[device], (part + 1) * ROUNDS[device]):
        assert run_round(seed, device)


@pytest.mark.slow
@on(NUMPY, GPU)
@pytest.mark.parametrize("seed", range(1000, 1030))
def test_campaign_on_arrays_of_many_blocks(device, seed):
    assert run_round(seed, device, scale=30)


@st.composite
def small_cases(draw, function):
    """Windows, strides and paddings as large as the input, where the edge cases are."""
    rank, small = draw(st.integers(1, 3)), st.integers(1, 3)

    def per_axis(entries):
        return st.lists(entries, min_size=rank, max_size=rank).map(tuple)

    side = st.integers(-2, 3 if "pool" in function else 7)
    padding = draw(st.sampled_from(NAMES) | per_axis(st.tuples(side, side)))
    sizes, taps = draw(per_axis(st.integers(1, 9))), draw(per_axis(st.integers(1, 4)))
    options = {"stride": draw(per_axis(st.integers(1, 4))), "dilation": draw(per_axis(small))}
    groups, channels, filters = draw(st.tuples(small, small, small))
    window = (groups * filters, channels, *taps)
    if "pool" in function:
        window, options["ceil_mode"] = taps, draw(st.booleans())
    else:
        options["groups"] = groups
    if function == "conv_transpose":
        channels = filters
        options["output_padding"] = 0 if padding in NAMES else draw(st.integers(0, 4))
    else:
        options["padding_mode"] = draw(st.sampled_from(MODES) | per_axis(st.sampled_from(MODES)))
    if "avg" in function:
        options["count_include_pad"] = draw(st.booleans())
    elif function in ("max_pool", "min_pool"):
        options["return_indices"] = True
    return Case(
        "small",
        function,
        (draw(small), groups * channels, *sizes),
        window,
        {**options, "padding": padding},
        layout=draw(st.sampled_from(["first", "last"])),
        precision=draw(st.sampled_from(["full", "reproducible", "fast"])),
    )


@pytest.mark.parametrize("place", [NUMPY, SLOW_SIMULATOR, SLOW_GPU])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_small_geometry(place, function):
    @settings(
        max_examples=EXAMPLES[place],
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(small_cases(function))
    def search(case):
        # Not a fixture: Hypothesis wakes lazy modules, some of which need the real CuPy.
        with using(place) as device:
            assert check_or_refuse(case, device)

    search()
