"""Multi-channel, strided, padded convolution and pooling for NumPy and CuPy arrays."""

from ._api.arguments import output_size
from ._api.convolution import (
    conv,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from ._api.dispatch import explain
from ._api.gradients import avg_pool_grad, conv_grad_input, conv_grad_weight, max_pool_grad
from ._api.pooling import (
    avg_pool,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from ._cuda.runtime.device import NoGpuError
from ._plan.plan import Plan

__version__ = "0.1.0"

__all__ = [
    "NoGpuError",
    "Plan",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "avg_pool_grad",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "explain",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_pool_grad",
    "output_size",
]
