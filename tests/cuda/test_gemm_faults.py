"""Faults planted in the GEMM kernels and their helpers, each of which a case must catch.

When an edit removes the text of a fault, plant the same kind of fault in the new text.
"""

import pytest

from gpuconv._cuda import selfcheck
from tests.api import test_extreme_values as extreme
from tests.cuda.test_planted_faults import WRONG, Planted
from tests.simulator import replacing, simulated_gpu
from tests.support.case import real_numbers
from tests.support.checking import check_algorithms
from tests.support.gemm_cases import NAMED, on_kernel, tiling
from tests.support.picks import by_model, for_large_problems

RACE = "shared race|missing wait|unwritten read"

# fmt: off
HALO = {
    "ring_without_a_barrier": Planted(
        "halo.cu", "__syncthreads();  // This stage", "// This stage", "conv-dense", "gemm", RACE),
    "restages_without_a_barrier": Planted(
        "halo.cu", "__syncthreads();  // Nothing reads the halo", "// Nothing reads the halo",
        "conv-dense_deep", "gemm", RACE),
    "waits_for_one_stage_too_few": Planted(
        "halo.cu", "await_stages<AHEAD - 1>();", "await_stages<AHEAD>();",
        "conv-dense", "gemm", "missing wait"),
    "does_not_wait_for_its_copies": Planted(
        "halo_loader.cuh", "await_stages<0>();", "", "conv-bundles", "mma", "missing wait"),
    "mixes_the_groups_of_a_bundle": Planted(
        "halo_weights.cu", "channel >= 0 &&", "channel >= -p.channels &&",
        "conv-bundles", "mma", f"{WRONG}|out of bounds"),
    "stores_past_the_last_remainder": Planted(
        "halo_geometry.cuh", "remainder >= p.axes[a].tail", "remainder > p.axes[a].tail",
        "conv_transpose-decoder", "gemm", f"{WRONG}|out of bounds|race"),
    "takes_a_stride_for_a_shift": Planted(
        "halo_geometry.cuh", "tap * axis.shift", "tap * axis.stride", "conv-stem", "gemm",
        f"{WRONG}|{RACE}"),
    "samples_share_a_halo": Planted(
        "halo_geometry.cuh", "(axis.sites.value - axis.box.value)", "0",
        "conv-short_signals", "mma", WRONG),
    "starts_every_stretch_at_a_slice": Planted(
        "halo_geometry.cuh", "Index n = skipped + (", "Index n = (", "conv-prefetched", "mma",
        "unwritten output", pick=tiling("96x64,planes=2")),
    "levels_ignore_the_stride": Planted(
        "halo_cores.cuh", "lines + m / LEVEL_TILES * STACK_STRIDE", "lines + m / LEVEL_TILES",
        "conv-strided_stacks", "mma", WRONG, pick=tiling("stack=4")),
    "repairs_every_level_from_the_first": Planted(
        "halo_cores.cuh", "r / 2 / LEVEL_TILES * STACK_STRIDE + tap", "tap",
        "conv_transpose-stacks", "tf32x3", WRONG, extreme.non_finite_data, tiling("stack=3")),
    "prefetches_the_same_slab": Planted(
        "halo.cu", "loader.prefetch(slab + 1)", "loader.prefetch(slab)",
        "conv-prefetched", "mma", WRONG, pick=tiling("96x64,planes=2")),
    "folds_taps_onto_one_slot": Planted(
        "halo_geometry.cuh", "Site site{0, number % FOLD}", "Site site{0, 0}",
        "conv-folded_planes", "mma", f"{WRONG}|{RACE}"),
    "wgmma_drops_a_product": Planted(
        "halo_cores.cuh", "start(into, a[step], PARTS - 1,", "if (0) start(into, a[step], 0,",
        "conv-dense", "wgmma", WRONG),
    "wgmma_without_the_proxy_fence": Planted(
        "halo.cu", "publish_tiles();", "", "conv-dense_float16", "wgmma", "missing fence"),
    "wgmma_does_not_wait": Planted(
        "halo_cores.cuh", "wgmma_wait<0>();", "wgmma_wait<1>();", "conv-dense_float16", "wgmma",
        "missing wait"),
    "multiplies_absent_weights": Planted(
        "halo_cores.cuh", "!is_absent(b[c])", "true",
        "conv-bundles", "mma", WRONG, extreme.non_finite_data),
    "multiplies_absent_padding": Planted(
        "halo_cores.cuh", "TRANSPOSED && is_absent(a)", "false",
        "conv_transpose-decoder", "gemm", WRONG, extreme.infinite_weights),
    "repairs_sums_that_were_sound": Planted(
        "gemm_sums.cuh", "marks[r] & present", "present",
        "conv-dense", "tf32x3", WRONG, extreme.non_finite_data),
    "tf32x3_drops_a_product": Planted(
        "tf32x3.cuh", "mma_tf32(run, a_high, b_low);", "", "conv-dense", "tf32x3", WRONG),
    "tf32x3_splits_large_whole_numbers": Planted(
        "tf32x3.cuh", "(value == rintf(value))", "false",
        "conv-dense", "tf32x3", WRONG, extreme.large_whole_factors),
    "tf32x3_splits_subnormals": Planted(
        "tf32x3.cuh", "(size >= 0x1p-51f)", "true",
        "conv-dense", "tf32x3", WRONG, extreme.barely_normal_data),
}
TAP_BY_TAP = {
    "sum_drops_the_last_split": Planted(
        "sum.cu", "split < p.splits ?", "split < p.splits - 1 ?",
        "conv_grad_weight-dense", "direct", WRONG),
    "ring_without_a_barrier": Planted(
        "gemm.cu", "__syncthreads();  // This tile", "// This tile", "conv-dense", "gemm", RACE),
    "waits_for_one_stage_too_few": Planted(
        "gemm.cu", "await_stages<AHEAD - 1>();", "await_stages<AHEAD>();",
        "conv-dense_float16", "mma", "missing wait"),
    "trusts_absent_padding": Planted(
        "gemm.cu", "TRANSPOSED && PADDED_AXES", "false",
        "conv_transpose-decoder", "gemm", WRONG, extreme.infinite_weights),
    "repairs_with_filled_in_zeros_as_parts": Planted(
        "gemm.cu", "__float_as_uint(value) == 0", "false",
        "conv-dense", "tf32x3", WRONG, extreme.barely_normal_data),
    "sums_terms_of_the_next_split": Planted(
        "gemm_loader.cuh", "n < stop_term", "n <= stop_term",
        "conv_grad_weight-dense", "gemm", f"{WRONG}|out of bounds|unwritten read"),
    "swizzle_that_wgmma_does_not_share": Planted(
        "gemm_tile.cuh", "(line & 7) * CHUNK", "(line & 3) * CHUNK",
        "conv-dense_float16", "wgmma", WRONG),
    "wgmma_without_the_proxy_fence": Planted(
        "gemm_sums.cuh", "fence_async_proxy();", "", "conv-dense_float16", "wgmma",
        "missing fence"),
    "wgmma_leaves_too_many_in_flight": Planted(
        "gemm_cores.cuh", "wgmma_wait<IN_FLIGHT>();", "wgmma_wait<IN_FLIGHT + 1>();",
        "conv-dense_float16", "wgmma", "missing wait"),
}
# fmt: on
FAULTS = [
    pytest.param(fault, halo, id=f"{'halo' if halo else 'gemm'}_{name}")
    for halo, faults in ((True, HALO), (False, TAP_BY_TAP))
    for name, fault in faults.items()
]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "halo"), FAULTS)
def test_a_case_catches(fault, halo, monkeypatch):
    # Otherwise the library's own check of tensor cores would catch some of them first.
    monkeypatch.setattr(selfcheck, "verdict", lambda *_, **__: True)
    case = NAMED[fault.case]
    values = fault.values(case) if fault.values else (case.operands(real_numbers), False)
    pick = by_model if fault.algorithm == "direct" else on_kernel(halo, "waves=0")
    if fault.pick is not for_large_problems:
        pick = fault.pick
    with (
        simulated_gpu(mutate=replacing(fault.file, fault.old, fault.new)),
        pytest.raises(AssertionError, match=fault.symptom),
    ):
        check_algorithms(case, "cuda", [("planted", *values)], [fault.algorithm], pick=pick)
