"""`Axis` and its rewrites, against enumeration over every small axis."""

from itertools import product

import numpy as np
import pytest

from gpuconv._core.geometry import Axis, as_slice, sources
from tests.support import reference
from tests.support.campaign import MODES, NAMES

GEOMETRIES = list(product(range(1, 8), range(1, 5), range(1, 5), range(1, 4)))
"""Size, taps, stride and dilation."""
PAIRS = list(product([-2, 0, 1, 5], [-1, 0, 3]))


def fitted(ceil_mode=False):
    for geometry, pair in product(GEOMETRIES, PAIRS):
        if (axis := Axis(*geometry).fit(*pair, ceil_mode)).out > 0:
            yield axis, pair


def links(axis):
    """Every (output, tap, position)."""
    pairs = product(range(axis.out), range(axis.taps))
    return {(o, t, o * axis.stride + t * axis.dilation - axis.before) for o, t in pairs}


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_the_size_formula_counts_the_windows(ceil_mode):
    for (size, taps, *steps), pair in product(GEOMETRIES, PAIRS):
        (expected,) = reference.axes_of([size], [taps], steps[0], [pair], steps[1], ceil_mode)
        assert max(0, Axis(size, taps, *steps).fit(*pair, ceil_mode).out) == expected.out


@pytest.mark.parametrize("name", NAMES)
def test_named_padding(name):
    for size, taps, stride, dilation in GEOMETRIES:
        (expected,) = reference.axes_of([size], [taps], stride, name, dilation)
        assert Axis(size, taps, stride, dilation).named_padding(name) == expected[4:6]
        assert name != "same" or expected.out == -(-size // stride)


def test_positions_and_reach():
    for axis, _ in fitted():
        found = {(o, t, p) for t in range(axis.taps) for o, p in enumerate(axis.positions(t))}
        assert found == links(axis)
        positions = [position for _, _, position in found]
        assert axis.reach == range(min(positions), max(positions) + 1)
        assert axis.padded == any(position not in range(axis.size) for position in positions)


def test_swapping_exchanges_outputs_and_taps():
    for axis, _ in fitted():
        assert links(axis.swapped()) == {(t, o, p) for o, t, p in links(axis)}


def test_unfolding_makes_the_padding_real():
    for axis, _ in fitted():
        assert links(axis.unfolded()) == {(o, t, p + axis.before) for o, t, p in links(axis)}
        assert not axis.unfolded().padded


def test_phases_hold_each_product_once_and_insert_no_zeros():
    for axis, _ in fitted():
        phases = axis.phases()
        found = [
            (output, phase.taps[tap], phase.cells[cell])
            for phase in phases
            for cell, tap, output in links(phase.axis)
            if output in range(axis.out)
        ]
        assert sorted(found) == sorted(link for link in links(axis) if 0 <= link[2] < axis.size)
        assert len(phases) <= axis.stride
        assert sum(len(phase.taps) for phase in phases) <= axis.taps
        assert all(phase.axis.stride == 1 and phase.taps and phase.cells for phase in phases)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_counts_of_whole_axes_and_of_parts(ceil_mode):
    for axis, (before, after) in fitted(ceil_mode):
        limits = {True: range(-before, axis.size + after), False: range(axis.size + min(after, 0))}
        for include_padding, cells in limits.items():
            outputs = [o for o, _, position in links(axis) if position in cells]
            expected = np.bincount(outputs, minlength=axis.out).tolist()
            assert axis.counts(include_padding).tolist() == expected
        if axis.out > 1:
            assert axis.part(range(1, axis.out)).counts(False).tolist() == expected[1:]


@pytest.mark.parametrize("mode", MODES)
def test_sources_equal_np_pad(mode):
    for size in range(1, 7):
        expected = reference.Axis(size, 1, 1, 1, before=20, after=23, out=0).sources(mode)
        assert sources(range(-20, size + 23), size, mode).tolist() == expected.tolist()


@pytest.mark.parametrize("cells", [range(0), range(5, 2), range(1, 9, 3), range(6, -1, -2)])
def test_as_slice(cells):
    assert range(10)[as_slice(cells)] == cells
