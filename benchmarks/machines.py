"""Where arrays live, how time is taken, and how fast the hardware can go, on either device."""

import os
import platform
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from math import ceil
from pathlib import Path
from statistics import median

import numpy as np

from gpuconv._cuda import algorithms, runtime
from gpuconv._cuda.runtime import compiler
from gpuconv._cuda.selfcheck import UNPROVEN

from .row import DTYPES, random


class Machine:
    """What the two devices share."""

    device: str
    tensor_device: str
    block_seconds: float
    """How long one contender is timed for before the next has its turn."""

    def tensor(self, array):
        """A PyTorch tensor with the same order in memory."""
        import torch

        if array.dtype == DTYPES["bf16"]:
            return self.tensor(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array).to(self.tensor_device)

    def comparable(self, result):
        """Any contender's result as this device's kind of array, in float32 or wider."""
        if hasattr(result, "detach"):
            result = result.detach()
            result = self.from_tensor(result.float() if result.element_size() == 2 else result)
        if result.dtype.kind in "biu":
            return result.astype(np.float64)
        return result.astype(np.float32) if result.itemsize == 2 else result

    def block(self, calls):
        """The median seconds a call, over one block. `calls` differ only in their buffers."""
        turns = cycle(calls)
        # Held results keep the allocator from handing out the same, cached, output every time.
        held = deque(maxlen=len(calls) - 1)

        def each_of(count):
            return self.elapsed(lambda: held.extend(f() for f in islice(turns, count))) / count

        warm = each_of(2 * len(calls) - 1)
        count = ceil(self.block_seconds / 20 / warm)
        deadline, times = time.perf_counter() + self.block_seconds, []
        while len(times) < 2 or time.perf_counter() < deadline:
            times.append(each_of(count))
        return median(times)

    def torch_block(self, calls):
        """The same, for a contender that runs PyTorch."""
        return self.block(calls)

    def seconds(self, call):
        return self.block([call])


class Cpu(Machine):
    device = tensor_device = "cpu"
    block_seconds = 0.12
    pause_seconds = 0.15
    """OpenBLAS's workers spin for 110 ms after a call, and would slow the next contender."""
    stall_seconds = 1e-3
    """Threads that add more than this to a call are waiting for a core, not working."""
    attempts = 4

    def describe(self):
        facts = Path("/proc/cpuinfo")
        lines = facts.read_text().splitlines() if facts.exists() else []
        models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
        return f"{next(models, platform.machine())}, {os.cpu_count()} cores"

    def prepare(self, rows, candidates):
        """Nothing is compiled on the CPU."""

    def begin(self, row):
        """Nor is there any setting to match."""

    def place(self, array):
        return array

    def from_tensor(self, tensor):
        return tensor.numpy()

    def copies(self, nbytes):
        return 1

    def elapsed(self, work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def block(self, calls):
        time.sleep(self.pause_seconds)
        return super().block(calls)

    def torch_block(self, calls):
        """At PyTorch's better thread count: one, or all.

        Its threads sometimes share a core for seconds, and every call then waits for the
        scheduler, which would pass for a large win. Such a block is taken again.
        """
        import torch

        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            alone = self.block(calls)
        finally:
            torch.set_num_threads(threads)
        for _ in range(self.attempts):
            together = self.block(calls)
            if together < alone + self.stall_seconds:
                break
        return min(alone, together)

    def ceilings(self, side=1024):
        """Bytes a second for a copy, and FLOPs a second for each kind of matrix product."""
        source = random((16 * side, side), np.dtype(np.float32))
        copy = partial(np.copyto, np.empty_like(source), source)
        rates = {"copy": 2 * source.nbytes / self.seconds(copy)}
        for name in ("f32", "f64"):
            matrix = source[:side].astype(DTYPES[name])
            rates[name] = 2 * side**3 / self.seconds(partial(np.matmul, matrix, matrix))
        return rates


class Gpu(Machine):
    device = tensor_device = "cuda"
    block_seconds = 0.02
    most_copies = 256
    """Rows so small that they would need more than this to leave L2 are bound by the host."""

    def __init__(self):
        self.gpu = runtime.require()

    def place(self, array):
        return self.gpu.upload(array)

    def from_tensor(self, tensor):
        return self.gpu.cupy.from_dlpack(tensor)

    def describe(self):
        return self.gpu.card().name

    def prepare(self, rows, candidates):
        """Compile on every core at once: one after another would take most of the run."""
        programs = (algorithms.dense_programs(row.problem, self.gpu.card()) for row in rows)
        kernels = {}
        for recorded in programs:
            proven = [program for name, program in recorded.items() if name not in UNPROVEN]
            for program in recorded.values() if candidates else proven[:1]:
                kernels |= dict.fromkeys(launch.kernel for launch in program.launches)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for kernel in kernels:  # A failure comes up again, and is reported, with its row.
                pool.submit(compiler.build, kernel)

    def begin(self, row):
        """Give PyTorch its best settings at the row's accuracy."""
        import torch

        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = row.fast
        # Each library hoards freed memory where the other cannot have it.
        torch.cuda.empty_cache()
        self.gpu.cupy.get_default_memory_pool().free_all_blocks()

    def copies(self, nbytes):
        """How many sets of buffers to rotate, so that none is still in L2 when its turn comes."""
        cache = self.gpu.cupy.cuda.Device().attributes["L2CacheSize"]
        return min(self.most_copies, ceil(3 * cache / nbytes))

    def elapsed(self, work):
        # CuPy and PyTorch both work on the default stream, so these events time either.
        cuda = self.gpu.cupy.cuda
        start, stop = cuda.Event(), cuda.Event()
        start.record()
        work()
        stop.record()
        stop.synchronize()
        return cuda.get_elapsed_time(start, stop) / 1e3

    def ceilings(self, side=8192):
        import torch

        source = torch.rand(side, side, device=self.tensor_device) - 0.5
        copy = partial(torch.empty_like(source).copy_, source)
        rates = {"copy": 2 * source.nbytes / self.seconds(copy)}
        for name, dtype in (
            ("f16", torch.float16),
            ("tf32", torch.float32),
            ("f32", torch.float32),
            ("f64", torch.float64),
        ):
            torch.backends.cuda.matmul.allow_tf32 = name == "tf32"
            matrix = source.to(dtype)
            rates[name] = 2 * side**3 / self.seconds(partial(torch.matmul, matrix, matrix))
        return rates
