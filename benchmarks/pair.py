"""A row that is any call beside its peers, where a `Row` is a layer. See `benchmarks.suites`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from .contenders import OURS, Contender, scipy_of
from .row import random


class Noise(NamedTuple):
    """An operand of seeded random cells: from -0.5 to 0.5, or integers from 0 to 255."""

    shape: tuple[int, ...]
    dtype: str = "f4"
    then: Callable = np.asarray
    """Applied to the host array before any timing, as to plant a NaN or change the layout."""


@dataclass(frozen=True, eq=False)
class Pair:
    name: str
    operands: Sequence[Noise]
    ours: Callable
    """Takes the operands, on the device, and returns an array or a tuple of them."""
    peers: Mapping[str, Callable]
    """The same for each peer. One whose name starts with "torch" is given tensors, and one whose
    name starts with "scipy" is cupyx's on a GPU: it takes that package as its first argument."""
    tolerance: float = 2e-4
    """As a share of the largest result."""
    reference: Callable | None = None
    """If the peers are yardsticks that compute something else, the right result, on the host."""
    tensors: bool = False
    """Whether `ours` is given tensors."""
    fast: bool = False
    """Whether PyTorch may use TF32."""

    @property
    def input_shape(self):
        return self.operands[0].shape

    def arrays(self):
        return [then(random(shape, np.dtype(dtype))) for shape, dtype, then in self.operands]

    def contenders(self, device):
        """gpuconv, then its peers."""

        def contender(name, function, tensors):
            if name.startswith("scipy"):
                package = scipy_of(device)
                name, function = name.replace("scipy", package, 1), partial(function, package)
            return Contender(name, lambda arrays: partial(function, *arrays), tensors)

        peers = (contender(name, f, name.startswith("torch")) for name, f in self.peers.items())
        return [contender(OURS, self.ours, self.tensors), *peers]


class Suite(NamedTuple):
    """A class of pairs, each held against its fastest peer."""

    name: str
    pairs: Sequence[Pair]
    cpu: float | None = None
    """The ratio to reach on the CPU. Without one, the class is shown but held to nothing."""
    cuda: float | None = None
    devices: tuple[str, ...] = ("cpu", "cuda")


def stand_in(name, function, operands, *args, tolerance=2e-4, **kwargs):
    """A function such as ``"signal.convolve"`` beside SciPy's, or cupyx's on a GPU.

    Each is called with the operands, then `args` and `kwargs`.
    """
    module, _, attribute = function.partition(".")

    def call(package, *arrays):
        return _function(f"{package}.{module}", attribute)(*arrays, *args, **kwargs)

    return Pair(name, operands, partial(call, "gpuconv"), {f"scipy.{module}": call}, tolerance)


def torch_function(name):
    """A function of `torch.nn.functional`."""
    return _function("torch.nn.functional", name)


@cache
def _function(module, name):
    return getattr(import_module(module), name)
