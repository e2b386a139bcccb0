"""What the cost model knows about a GPU. All of its constants are here."""

from dataclasses import dataclass
from typing import NamedTuple

from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import ceil_div, round_up


class Rates(NamedTuple):
    """Peak multiply-adds a clock on one multiprocessor."""

    float32: int
    float64: int
    tensor16: int
    """On tensor cores, with float32 sums. TF32 runs at half of this."""
    tensor64: int


# Nominal, by compute capability; none is measured. Other cards take the nearest below.
RATES = {
    75: Rates(64, 2, 512, 0),
    80: Rates(64, 32, 1024, 64),
    86: Rates(128, 2, 256, 2),  # GeForce; workstation cards have twice the tensor rate.
    90: Rates(128, 64, 2048, 128),
    100: Rates(128, 64, 2048, 64),
    103: Rates(128, 2, 2048, 2),
    110: Rates(128, 2, 256, 2),
}

# Everything from here to the first function is an estimate. The per-candidate times of
# `python -m benchmarks --candidates` are there to correct them.
EFFICIENCY = {
    "memory": 0.9,
    "issue": 0.95,
}
"""The share of its peak that each resource is expected to reach."""
INT64_RATE = 16
"""Multiply-adds a clock: each takes four 32-bit ones."""
SPARE_REGISTERS = 24
SIMPLE_THREADS = 256
"""The block size of kernels whose threads work alone."""
LAUNCH_SECONDS = 2e-6
MENU_TRAFFIC = 0.5
"""Menus are drawn up for this share of the bytes. Memory would hide what tells shapes apart."""
WORTH_A_KERNEL_SECONDS = 20e-6
"""The least gain for which a layer compiles a kernel that only its smallest images would use."""
ARRAY_STEP_SECONDS = 200e-6
"""The host's time for a round of about ten CuPy operations, transforms among them."""
LATENCY_CLOCKS = 700
"""A round trip to device memory."""
L2_BYTES_PER_CLOCK = 34
"""For one multiprocessor."""
PARTIAL_SECTOR_COST = 0.25
"""Of the unwritten bytes in partly written sectors, the share that costs a trip to memory."""
SATURATING_WARPS = 8
"""Resident warps that keep a multiprocessor busy."""
HOST_BYTES_PER_SECOND = 8e9
"""Copies to and from pageable host memory."""
HOST_CALL_SECONDS = 150e-6
"""The fixed cost of uploading, launching and downloading."""


class StripCosts(NamedTuple):
    """Issue slots in ``strip.cu``, read from its SASS. Comparisons and selections take two."""

    terms: dict[str, int]
    setup: int = 130
    row: int = 4
    mapping: int = 8
    """More for each row, under a padding mode."""
    load: int = 3
    share: int = 2
    """More for each cell of an average's gradient."""
    store: int = 3
    result: int = 2
    wide_indices: float = 1.8
    """A factor on all of them, for 64-bit indices."""
    loads_in_flight: int = 80
    """Words that a thread waits for together."""


STRIP = StripCosts({"convolve": 1, "mean": 1, "spread": 1, "route": 3, "max": 4, "argmax": 6})


def filling_slices(boxes: int, wave: int) -> int:
    """Slices of each of a few sums: one wave of blocks, or so many that the last hardly matters."""
    return wave // boxes if 4 * boxes <= wave else ceil_div(4 * wave, boxes)


class GemmCosts(NamedTuple):
    """Of ``halo.cu`` and ``gemm.cu``. Their instruction counts stand beside their tilings."""

    mma_share: float = 0.95
    mma_ceiling: int = 1200
    """Multiply-adds a clock. Hopper gives its full rate only to `wgmma`."""
    wgmma_share: float = 0.75
    wait_clocks: int = 600
    """For loads, some of which L2 serves."""
    burst_bytes: int = 128
    """A clock, while a block waits for them."""
    barrier_clocks: int = 100
    loop_clocks: float = 1.35
    """For each instruction of a main loop, if its warp runs alone."""
    stall_clocks: int = 3
    """For each instruction outside a main loop, where most wait for the one before."""
    hiding_clocks: int = 900
    """Of multiplying one stage of weights, from which on that hides the loads of the next."""
    chunk_clocks: float = 0.3
    """That staging 16 bytes of a halo adds to a block's time."""
    line_sites: int = 5
    """As costly to stage as a line of a box is to start: it cuts sectors and banks."""
    tap_by_tap: float = 1.2
    """The time of a product in ``gemm.cu``, as a multiple of that on a halo."""
    phased_stores: float = 1.4
    """A factor on the time that L2 takes for a stride phase's partly written sectors."""


GEMM = GemmCosts()


def _blocks_in_registers(threads: int, registers: int) -> int:
    """Each of four schedulers has 512 registers for each lane, and holds whole warps."""
    return 4 * (512 // round_up(registers, 8)) // ceil_div(threads, 32)


def overlapped(*limits: float) -> float:
    """The time under several limits. They overlap imperfectly, so the lesser count a little."""
    return float(sum([limit**4 for limit in limits]) ** (1 / 4))


@dataclass(frozen=True)
class Card:
    name: str
    arch: int
    """Compute capability, as in 90 for 9.0."""
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_per_block: int
    shared_per_multiprocessor: int
    clock: float
    """In hertz."""
    bandwidth: float
    """In bytes a second."""

    @property
    def rates(self) -> Rates:
        return RATES[max((arch for arch in RATES if arch <= self.arch), default=min(RATES))]

    @property
    def issue_rate(self) -> float:
        """Instructions a clock on one multiprocessor, counting each thread's."""
        return 128 * EFFICIENCY["issue"]

    def fma_rate(self, sums: DType) -> float:
        """Multiply-adds a clock on one multiprocessor, without tensor cores."""
        if sums.itemsize <= 4:
            return self.rates.float32
        return self.rates.float64 if sums.kind == "f" else INT64_RATE

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Blocks that fit on a multiprocessor together."""
        return min(
            16,
            self.threads_per_multiprocessor // threads,
            _blocks_in_registers(threads, registers),
            self.shared_per_multiprocessor
            // (shared_bytes + (1024 if self.arch >= 80 else 0) or 1),
        )

    def promised_blocks(self, threads: int, registers: int, resident: int) -> int:
        """The launch bound for a kernel, with room to spare so that ptxas does not spill."""
        return max(1, min(resident, _blocks_in_registers(threads, registers + SPARE_REGISTERS)))

    def seconds(
        self,
        *,
        blocks: int,
        threads: int,
        resident: int,
        clocks: float,
        waits: float,
        nbytes: float,
    ) -> float:
        """The estimated time of one launch.

        A block needs `clocks` of a multiprocessor to itself, and waits for memory `waits` times.
        The `resident` blocks overlap their waits; `nbytes` cross the memory bus in all.
        """
        share = ceil_div(blocks, self.multiprocessors)
        together = max(1, min(resident, share))
        busy = share * clocks / min(1, together * threads / 32 / SATURATING_WARPS) ** 0.5
        alone = clocks + waits * LATENCY_CLOCKS + nbytes / max(blocks, 1) / L2_BYTES_PER_CLOCK / 2
        waiting = ceil_div(share, together) * alone
        memory = nbytes / (self.bandwidth * EFFICIENCY["memory"])
        return LAUNCH_SECONDS + overlapped(busy / self.clock, waiting / self.clock, memory)

    def simple_seconds(
        self, threads: int, instructions: float, loads: float, nbytes: float
    ) -> float:
        """The estimated time of small blocks whose threads each wait for `loads` loads in turn."""
        return self.seconds(
            blocks=ceil_div(threads, SIMPLE_THREADS),
            threads=SIMPLE_THREADS,
            resident=self.resident_blocks(SIMPLE_THREADS, 40, 0),
            clocks=SIMPLE_THREADS * instructions / self.issue_rate,
            waits=loads,
            nbytes=nbytes,
        )


# One card of each architecture that the kernels are compiled and simulated for.
REFERENCE_CARDS = {
    "sm_75": Card("T4", 75, 40, 1024, 64 << 10, 64 << 10, 1.59e9, 0.32e12),
    "sm_80": Card("A100", 80, 108, 2048, 163 << 10, 164 << 10, 1.41e9, 2.04e12),
    "sm_90": Card("H100", 90, 132, 2048, 227 << 10, 228 << 10, 1.98e9, 3.35e12),
    "sm_120": Card("RTX 5090", 120, 170, 1536, 99 << 10, 100 << 10, 2.41e9, 1.79e12),
}
