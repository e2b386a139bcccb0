"""Lazy convolution, pooling and filters of Dask arrays, for data beyond one GPU or one machine.

Chunks may be NumPy or CuPy arrays of any sizes. Each block of the result is one call of the core on
a chunk and its halo, so with ``precision="reproducible"`` it has the bits of the whole-array call.
"""

from . import ndimage
from ._layers import (
    avg_pool,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    conv,
    conv1d,
    conv2d,
    conv3d,
    max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    min_pool,
    min_pool1d,
    min_pool2d,
    min_pool3d,
)

__all__ = [
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "min_pool",
    "min_pool1d",
    "min_pool2d",
    "min_pool3d",
    "ndimage",
]
