"""What can be counted, without a GPU, about each kernel that the GPU workloads select."""

from copy import copy
from typing import Any, Literal, NamedTuple

import numpy as np

from gpuconv._cuda import algorithms, runtime
from gpuconv._cuda.model import LAUNCH_SECONDS, REFERENCE_CARDS
from gpuconv._cuda.runtime.compiler import Kernel
from gpuconv._cuda.selfcheck import TENSOR_CORES, UNPROVEN

from . import sass

FMA_SHARE = {"gemm": 0.8, "tile": 0.75}
"""Of an arithmetic-bound main loop's instructions. Other kernels are held to the tile's."""
SECTOR_USE = 0.9
"""Of the bytes in the sectors that a memory-bound row moves."""
SAMPLED_BLOCKS = 3

_SHARED = {"LDS", "STS", "LDSM", "LDGSTS"}


def programs(row, card, algorithm="auto"):
    """The one named, or what "auto" picks and, beside a GEMM, those reached by name only."""
    recorded = algorithms.dense_programs(row.problem, card)
    wanted = [
        next(name for name in recorded if name not in UNPROVEN)
        if algorithm == "auto"
        else algorithm
    ]
    if algorithm == "auto" and wanted[0] in ("gemm", *TENSOR_CORES):
        wanted += UNPROVEN
    return {name: recorded[name] for name in wanted if name in recorded}


class Traffic(NamedTuple):
    """What the simulator saw a few blocks do."""

    sites: list[Any]
    counts: dict[str, Any]

    def sector_use(self, *accesses):
        """A block's loads share its cache, but each store goes out as it is."""
        useful = moved = 0
        for access in accesses:
            counts = self.counts[f"global {access}"]
            useful += counts.block_bytes if access == "load" else counts.bytes
            moved += 32 * (counts.block_sectors if access == "load" else counts.sectors)
        return useful / moved if moved else None

    def shared_sites(self, loop=None):
        """Accesses to shared memory: all, or those on source lines that a loop came from."""
        sites = [site for site in self.sites if site.access.startswith("shared")]
        if loop is None:
            return sites
        chains = {step.lines for step in loop if step.opcode in _SHARED}
        return [site for site in sites if any(_same_place(site, chain) for chain in chains)]


def _same_place(site, chain):
    """g++ and NVRTC may blame different lines of one statement, and have their own `ptx.cuh`."""
    files = {file for file, _ in chain} - {"ptx.cuh"}
    calls = [(file, int(line)) for file, line in (call.split(":") for call in site.calls)]
    calls = [(file, line) for file, line in calls if file in files]
    return bool(calls) and all(
        any((file, line + slip) in chain for slip in (-1, 0, 1)) for file, line in calls
    )


def simulate(problem, program, launch, arch):
    from tests.simulator import simulated_gpu

    alone = copy(program)
    alone.steps = [launch]
    with simulated_gpu(arch, count=True, sample=SAMPLED_BLOCKS) as gpu:
        operands = zip(problem.shapes, problem.dtypes, strict=True)
        arrays = [gpu.cupy.empty(shape, dtype) for shape, dtype in operands if shape is not None]
        alone.bind(runtime.require())(arrays)
    return Traffic(gpu.launches[-1].sites, gpu.launches[-1].counts)


class Finding(NamedTuple):
    """One launch of one row's program."""

    workload: str
    arch: str
    algorithm: str
    kernel: Kernel
    blocks: int
    role: Literal["arithmetic", "memory", "launch", "helper", "standby"]
    """The first two are the program's main launch, and say what bounds the row."""
    compiled: sass.Compiled
    traffic: Traffic | None

    @property
    def occupancy(self):
        """Blocks on a multiprocessor, and the share of its threads that they are."""
        card, threads = REFERENCE_CARDS[self.arch], self.kernel["THREADS"]
        registers = -(-self.compiled.registers // 8) * 8  # They are handed out eight at a time.
        blocks = card.resident_blocks(threads, registers, self.kernel["SHARED_BYTES"])
        return blocks, blocks * threads / card.threads_per_multiprocessor

    @property
    def loop_conflicts(self):
        """None if the loop was not simulated, or uses shared memory at no line that was seen."""
        if self.traffic is None:
            return None
        # With no loop to bound it, the arithmetic trails into the stores of the epilogue.
        loop = [s for s in self.compiled.loop if self.compiled.rolled or s.opcode != "STS"]
        sites = self.traffic.shared_sites(loop)
        if not sites and any(step.opcode in _SHARED for step in loop):
            return None
        return sum(site.counts.conflicts for site in sites)

    def faults(self):
        """What CI refuses."""
        if local := self.compiled.count({"LDL", "STL"}):
            yield f"{local} spills or local accesses in the main loop"
        yield from self.compiled.warnings

    def misses(self):
        """The other targets that it falls short of."""
        loop = self.compiled.loop
        if self.compiled.count(sass.TENSOR):
            copies = [step for step in loop if step.opcode == "LDGSTS"]
            if not copies or not all(".128" in step.mnemonic for step in copies):
                yield "not fed by 16-byte asynchronous copies"
        elif self.role == "arithmetic":
            wanted = FMA_SHARE.get(self.kernel.name, FMA_SHARE["tile"])
            # Where float64 is rationed, other instructions issue for free while a DFMA runs.
            rationed = "DFMA" in self.compiled.mix and REFERENCE_CARDS[self.arch].rates.float64 <= 2
            if self.compiled.count(sass.FMA) < wanted * len(loop) and not rationed:
                yield f"FMA under {wanted:.0%}"
            if any(step.divides for step in loop):
                yield "division"
        if self.traffic and self.loop_conflicts != 0:
            yield "bank conflicts" if self.loop_conflicts else "bank conflicts not counted"
        if self.traffic and self.role == "memory":
            use = self.traffic.sector_use("load", "store")
            if use is None or use < SECTOR_USE:
                yield f"sector use under {SECTOR_USE:.0%}"


def _bound(problem, card, compiled):
    """Which limit a perfect kernel of this kind would meet first."""
    rates, wide = card.rates, problem.dtype.itemsize == 8
    rate = rates.float64 if wide else rates.float32
    if compiled.count(sass.TENSOR):
        rate = rates.tensor64 if wide else rates.tensor16 * 2 // problem.dtype.itemsize
        if problem.dtype == np.float32 and problem.precision != "fast":
            rate /= 3  # Full accuracy takes three TF32 products.
    arithmetic = problem.products / (rate * card.multiprocessors * card.clock)
    if max(arithmetic, problem.nbytes / card.bandwidth) < LAUNCH_SECONDS / 10:
        return "launch"
    bound = not problem.pooling and arithmetic > problem.nbytes / card.bandwidth
    return "arithmetic" if bound else "memory"


def examine(workload, arch, algorithm="auto", simulated=True):
    """A finding for each launch of a workload on a reference card."""
    card, problem, findings = REFERENCE_CARDS[arch], workload.row.problem, []
    for name, program in programs(workload.row, card, algorithm).items():
        compiled = {launch.kernel: sass.inspect(launch.kernel) for launch in program.launches}
        # A launch that waits on a flag runs only for unusual data.
        usual = [launch for launch in program.launches if launch.tensors[0] is None]
        main = max(
            usual,
            key=lambda one: (compiled[one.kernel].count(sass.TENSOR | sass.FMA) > 0, one.seconds),
            default=None,
        )
        for launch in program.launches:
            code, standby = compiled[launch.kernel], launch.tensors[0] is not None
            role = "standby" if standby else "helper"
            if launch is main:
                role = _bound(problem, card, code)
            traffic = (
                simulate(problem, program, launch, arch) if simulated and not standby else None
            )
            place = str(workload), arch, name, launch.kernel, launch.blocks
            findings.append(Finding(*place, role, code, traffic))
    return findings


def attempt(*arguments):
    """`examine`'s findings, or else its error: one broken kernel must not hide the others."""
    try:
        return examine(*arguments), None
    except Exception as error:
        return [], f"{type(error).__name__}: {error}"
