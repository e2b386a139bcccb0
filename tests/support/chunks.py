"""What the tests of `gpuconv.dask` share. Importing it skips them where Dask is missing."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import strategies as st

da = pytest.importorskip("dask.array")
lazy = pytest.importorskip("gpuconv.dask")


def noise(seed, shape, dtype="f4"):
    """Floats whose sums depend on their order."""
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape)) * 50
    return (real + 1j * imag if dtype == "c8" else real).astype(dtype)


@st.composite
def chunked(draw, x):
    """Uneven chunks along every axis, empty ones included."""
    cuts = (sorted(draw(st.lists(st.integers(0, size), max_size=2))) for size in x.shape)
    edges = ([0, *inner, size] for inner, size in zip(cuts, x.shape, strict=True))
    return da.from_array(x, tuple(tuple(b - a for a, b in pairwise(each)) for each in edges))


def in_promised_chunks(array):
    """The computed array, each of whose chunks must have the shape and dtype that it declares."""

    def check(block, block_info):
        assert (block.shape, block.dtype) == (block_info[None]["chunk-shape"], array.dtype)
        return block

    return array.map_blocks(check, meta=array._meta).compute(scheduler="sync")


def local_cluster(folder):
    """A client of two worker processes on this machine."""
    return pytest.importorskip("distributed").Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address="127.0.0.1:0",
        local_directory=folder,
    )
