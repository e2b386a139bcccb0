"""Runs the shipped CUDA sources on the CPU, and fails on what would be wrong on a GPU.

::

    with simulated_gpu(arch="sm_90") as gpu:
        y = gpuconv.conv2d(x, w, device="cuda", algorithm="direct")
    gpu.launches

Only CuPy, CUDA's built-ins and `ptx.cuh` are replaced. g++ 12 or later builds each kernel with a
hook before every access, and the threads of a block run as fibers, on Linux. Times mean nothing.

=============  ==================================================================
gpu.py         `simulated_gpu`, kernels from text, and mutations of shipped ones
faults.py      every kind of fault
counts.py      bank conflicts and sectors
machine.py     devices, captures, and the record of launches and transfers
memory.py      allocations, and which of their bytes are written
toolchain.py   g++, addr2line and the cache in build/
engine.py      the calls into engine/
cupy/          the stand-in for CuPy
device/        what each kernel is compiled with
engine/        the scheduler, the checks and the matrix instructions
=============  ==================================================================
"""

from .counts import Counts, Site, total
from .faults import SimulatorFault
from .gpu import SimulatedGpu, replacing, simulated_gpu
from .machine import Launch

__all__ = [
    "Counts",
    "Launch",
    "SimulatedGpu",
    "SimulatorFault",
    "Site",
    "replacing",
    "simulated_gpu",
    "total",
]
