"""Multi-channel, strided, padded convolution and pooling for NumPy and CuPy arrays."""

from .arguments import output_size
from .convolution import (
    conv,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from .cuda.runtime import NoGpuError
from .dispatch import explain
from .gradients import avg_pool_grad, conv_grad_input, conv_grad_weight, max_pool_grad
from .plan import Plan
from .pooling import (
    avg_pool,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)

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
