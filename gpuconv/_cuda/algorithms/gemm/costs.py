"""The time of a GEMM's launch, from what one block does."""

from typing import NamedTuple

from gpuconv._core.geometry import ceil_div
from gpuconv._cuda.model import EFFICIENCY, GEMM, L2_BYTES_PER_CLOCK, LAUNCH_SECONDS, Card


class Work(NamedTuple):
    """Of one block. Instructions are counted by the warp."""

    threads: int
    multiplying: float
    """Clocks of the tensor cores, or of the multipliers."""
    looping: float
    """Instructions in the main loop."""
    other: float
    """Instructions outside it, which mostly wait for one another."""
    wavefronts: float
    """Of shared memory and L1."""
    read: float
    """Bytes from L2."""
    written: float
    waits: float
    """For global memory, one after another."""
    barriers: float

    @property
    def pipes(self) -> float:
        """The clocks for which it needs a multiprocessor, if it never waits."""
        return _norm(3, self.multiplying, (self.looping + self.other) / 4, self.wavefronts)


def _norm(order: int, *limits: float) -> float:
    return float(sum([limit**order for limit in limits]) ** (1 / order))


def launch_seconds(card: Card, work: Work, *, blocks: int, resident: int, nbytes: float) -> float:
    """Resident blocks share a multiprocessor's pipes, and fill one another's waits."""
    warps, turns = work.threads / 32, ceil_div(blocks, card.multiprocessors)
    pipes = work.pipes
    loop = (
        max(work.multiplying, work.looping / min(warps, 4) * GEMM.loop_clocks)
        + work.barriers * GEMM.barrier_clocks
    )
    life = max(pipes, loop + work.other / warps * GEMM.stall_clocks)
    life += work.waits * GEMM.wait_clocks + work.read / GEMM.burst_bytes
    memory = max(
        nbytes / (card.bandwidth * EFFICIENCY["memory"]) * card.clock / turns,
        (work.read + work.written) / L2_BYTES_PER_CLOCK * blocks / turns / card.multiprocessors,
    )

    def wave(together: int) -> float:
        return _norm(4, life, (together**4 - 1) ** 0.25 * pipes, together * memory)

    full, rest = divmod(turns, resident)
    return LAUNCH_SECONDS + (full * wave(resident) + (wave(rest) if rest else 0)) / card.clock
