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
from ._api.gradients import (
    avg_pool_grad,
    avg_pool_grad1d,
    avg_pool_grad2d,
    avg_pool_grad3d,
    conv_grad_input,
    conv_grad_input1d,
    conv_grad_input2d,
    conv_grad_input3d,
    conv_grad_weight,
    conv_grad_weight1d,
    conv_grad_weight2d,
    conv_grad_weight3d,
    max_pool_grad,
    max_pool_grad1d,
    max_pool_grad2d,
    max_pool_grad3d,
)
from ._api.operations import explain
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
    "avg_pool_grad1d",
    "avg_pool_grad2d",
    "avg_pool_grad3d",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_grad_input",
    "conv_grad_input1d",
    "conv_grad_input2d",
    "conv_grad_input3d",
    "conv_grad_weight",
    "conv_grad_weight1d",
    "conv_grad_weight2d",
    "conv_grad_weight3d",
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
    "max_pool_grad1d",
    "max_pool_grad2d",
    "max_pool_grad3d",
    "output_size",
]
