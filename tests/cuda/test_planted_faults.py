"""Faults planted in the shipped kernels, each of which a case of the matrix must catch.

When an edit removes the text of a fault, plant the same kind of fault in the new text.
"""

from typing import NamedTuple

import pytest

from gpuconv._cuda import selfcheck
from tests.api import test_extreme_values as extreme
from tests.simulator import replacing, simulated_gpu
from tests.support.case import real_numbers
from tests.support.checking import check_algorithms, check_case
from tests.support.matrix import BY_NAME
from tests.support.picks import WITH_AN_INTERIOR, by_model, for_large_problems, labelled


class Planted(NamedTuple):
    file: str
    old: str
    new: str
    case: str
    algorithm: str
    symptom: str
    values: object = None
    """From `test_extreme_values`, if ordinary numbers do not show the fault."""
    pick: object = for_large_problems


WRONG = "cells are wrong"


def signed_zeros(case):
    return {"x": 0 * case.operands(real_numbers)["x"]}, True


# fmt: off
FAULTS = {
    "tile_restages_without_a_barrier": Planted(
        "tile.cu", "if (channel > 0 || round > 0) __syncthreads();", "",
        "conv-depthwise_3d", "tile", "shared race"),
    "tile_halo_off_by_one": Planted(
        "tile.cu", "- p.lead_y;", "- p.lead_y + (corner[Y_AXIS] > 0);",
        "conv-depthwise_tiles", "tile", WRONG),
    "tile_stores_past_the_edge": Planted(
        "tile.cu", "at.x < p.extents[X_AXIS]", "at.x <= p.extents[X_AXIS]",
        "conv-depthwise_planes", "tile", "out of bounds|race"),
    "tile_trusts_absent_padding": Planted(
        "tile.cu", "saw_nan |= is_nan(value);", "",
        "conv_grad_input-depthwise_strided", "tile", WRONG, extreme.infinite_weights),
    "tile_checks_only_the_first_filter": Planted(
        "tile.cu", "n < PLANES * FILTERS;", "n < 1;",
        "conv_grad_input-depthwise_strided", "tile", WRONG, extreme.infinite_weights),
    "tile_trusts_the_taps_that_fill_a_last_block": Planted(
        "tile.cu", "if (t >= count) continue;", "",
        "conv-tap_blocks", "tile", WRONG, extreme.infinite_last_cell, labelled("taps=1024")),
    "tile_stores_wide_into_any_array": Planted(
        "tile.cu", " && p.wide_stores", "",
        "conv-filter_reflect", "tile", "misaligned|out of bounds|race", pick=by_model),
    "staging_leaves_out_scattered_cells": Planted(
        "staging.cuh", "x - left + right", "x - left + right + 1",
        "conv-bank_uint16", "tile", f"{WRONG}|unwritten read|race", pick=by_model),
    "staging_takes_wide_padding_for_narrow": Planted(
        "staging.cuh", "(origin > -size && end < 2 * size)", "true",
        "conv-filter_wide_padding", "tile", f"{WRONG}|out of bounds", pick=by_model),
    "staging_takes_an_edge_for_the_interior": Planted(
        "staging.cuh", "origin >= 0 && origin + cells", "origin + cells",
        "conv-filter_tiles", "tile", f"{WRONG}|out of bounds", pick=WITH_AN_INTERIOR),
    "staging_misplaces_the_interior": Planted(
        "staging.cuh", "(columns.origin + top.x) * columns.stride", "top.x * columns.stride",
        "conv-filter_tiles_uint16", "tile", WRONG, pick=WITH_AN_INTERIOR),
    "doubling_negates_the_other_row": Planted(
        "doubling.cu", "row == p.negated_row", "row != p.negated_row",
        "conv-complex64", "direct", WRONG),
    "strip_reads_past_a_row": Planted(
        "strip.cuh", "real && found.real);", "real);",
        "conv-depthwise_planes", "strip", "out of bounds|race"),
    "strip_pools_the_overhang": Planted(
        "strip.cuh", "!OVERHANG || position < axis.end", "true",
        "avg_pool-replicated", "strip", WRONG),
    "strip_starts_on_the_wrong_phase": Planted(
        "strip.cu", "slide.up > 1 ? p.skews[axis] : 0", "0",
        "conv_grad_input-depthwise_strided", "strip", f"{WRONG}|unwritten"),
    "strip_trusts_absent_padding": Planted(
        "strip.cu", "return zero == 0;", "return true;",
        "conv_grad_input-depthwise_strided", "strip", WRONG, extreme.infinite_weights),
    "strip_sums_rows_first_when_reproducible": Planted(
        "strip.cu", "(OP == Op::mean && ANY_ORDER)", "OP == Op::mean",
        "avg_pool-reproducible", "strip", "bits differ"),
    "gather_keeps_the_second_index": Planted(
        "gather.cu", "index = first[p.first_strides(cell)];", "",
        "max_pool-separable", "separable", WRONG),
    "staging_does_not_wait": Planted(
        "staging.cuh", "await_stages<0>();", "",
        "conv-depthwise_last", "tile", "missing wait"),
    "split_restages_without_a_barrier": Planted(
        "split.cu", "if (n > slice) __syncthreads();", "",
        "conv_grad_weight-depthwise_many_tiles", "split", "shared race", pick=by_model),
    "split_multiplies_cells_beyond_the_output": Planted(
        "split.cu", "(y < rows && x < columns)", "true",
        "conv_grad_weight-depthwise_planes", "split", WRONG, extreme.non_finite_data),
    "team_merges_without_a_barrier": Planted(
        "team.cuh", "__syncthreads();\n    if (member < half)", "if (member < half)",
        "avg_pool-global", "split", "shared race|unwritten read"),
    "reflection_repeats_the_edge": Planted(
        "window.cuh", "-position - repeat", "-position - 1",
        "conv-filter_reflect", "direct", WRONG),
    "fold_skips_the_far_padding": Planted(
        "fold.cu", "max(position + 1, size)", "max(position + 1, size + 1)",
        "conv_grad_input-filter_reflect", "direct", WRONG),
    "ties_go_to_the_last_cell": Planted(
        "combine.cuh", "later <= best", "later < best",
        "max_pool-overlapping", "direct", WRONG),
    "a_maximum_prefers_one_zero": Planted(
        "combine.cuh", "later == best ? best : ", "",
        "max_pool-halving", "strip", "bits differ", signed_zeros),
    "a_stack_passes_the_last_group": Planted(
        "pool.cu", "i > 0 && to.group >= p.groups", "false",
        "avg_pool_grad-planes", "direct", "out of bounds|race"),
    "relu_swallows_nan": Planted(
        "epilogue.cuh", "total < floor", "!(total >= floor)",
        "conv-depthwise_planes", "tile", WRONG, extreme.non_finite_data),
    "direct_visits_taps_in_another_order": Planted(
        "window.cuh", "(visits.value - 1 - visit) * skip.value", "visit * skip.value",
        "conv_grad_input-dense_reproducible", "direct", "bits differ"),
}
# fmt: on


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_matrix_catches(fault, monkeypatch):
    # Otherwise the library's own check of tensor cores would catch some of them first.
    monkeypatch.setattr(selfcheck, "verdict", lambda *_, **__: True)
    case, only = BY_NAME[fault.case], [fault.algorithm]
    with (
        simulated_gpu(mutate=replacing(fault.file, fault.old, fault.new)),
        pytest.raises(AssertionError, match=fault.symptom),
    ):
        if fault.values:
            check_algorithms(
                case,
                "cuda",
                [("extreme values", *fault.values(case))],
                only,
                pick=fault.pick,
            )
        else:
            check_case(case, "cuda", only, pick=fault.pick)
