"""What the tests of `gpuconv.torch` share. Importing it skips them where PyTorch is missing."""

import pytest

torch = pytest.importorskip("torch")
ours = pytest.importorskip("gpuconv.torch")
F = torch.nn.functional

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
everywhere = pytest.mark.parametrize("place", DEVICES)

# A function, the shapes of its tensors, and its options.
SHARED = [
    ("conv1d", [(2, 4, 9), (6, 2, 3), (6,)], {"stride": 2, "padding": 2, "groups": 2}),
    ("conv1d", [(2, 7), (3, 2, 3)], {"padding": "same", "dilation": 2}),
    ("conv2d", [(2, 2, 5, 4), (3, 2, 3, 2), (3,)], {"stride": (2, 1), "padding": (1, 0)}),
    ("conv3d", [(1, 2, 3, 4, 3), (2, 1, 2, 2, 2)], {"groups": 2, "dilation": (1, 2, 1)}),
    ("conv_transpose1d", [(2, 4), (2, 3, 3), (3,)], {"stride": 3, "output_padding": 2}),
    ("conv_transpose1d", [(1, 2, 4), (2, 1, 2)], {"dilation": 3, "output_padding": 2}),
    ("conv_transpose2d", [(2, 2, 3, 3), (2, 2, 3, 2), (4,)], {"padding": 1, "groups": 2}),
    ("conv_transpose3d", [(1, 2, 2, 2, 2), (2, 1, 2, 2, 2)], {"stride": 2}),
    ("max_pool1d", [(2, 2, 9)], {"kernel_size": 3, "stride": 2, "dilation": 2}),
    (
        "max_pool2d",
        [(2, 2, 6, 5)],
        {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
    ),
    ("max_pool2d", [(2, 4, 5)], {"kernel_size": (2, 3), "stride": 1, "return_indices": True}),
    ("max_pool3d", [(1, 2, 4, 4, 2)], {"kernel_size": 2, "stride": ()}),
    ("avg_pool1d", [(2, 8)], {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
    ("avg_pool2d", [(2, 2, 5, 5)], {"kernel_size": 2, "ceil_mode": True}),
    ("avg_pool3d", [(1, 2, 3, 3, 3)], {"kernel_size": 2, "stride": 1, "divisor_override": 3}),
    ("adaptive_avg_pool1d", [(2, 3)], {"output_size": 5}),
    ("adaptive_avg_pool2d", [(2, 2, 7, 5)], {"output_size": (3, None)}),
    ("adaptive_avg_pool3d", [(1, 2, 4, 3, 2)], {"output_size": 1}),
    ("adaptive_max_pool1d", [(2, 2, 6)], {"output_size": 3}),
    ("adaptive_max_pool2d", [(2, 2, 7, 5)], {"output_size": (4, 3), "return_indices": True}),
    ("adaptive_max_pool3d", [(2, 3, 5, 2)], {"output_size": (None, 2, 3)}),
]
OURS_ONLY = [
    ("conv1d", [(2, 2, 2, 7), (2, 2, 3), (2,)], {"padding": "causal", "stride": 2}),
    ("conv1d", [(2, 3), (2, 2, 3)], {"padding": 5, "padding_mode": "reflect"}),
    ("conv2d", [(2, 4, 5), (1, 2, 2, 3)], {"padding": [(2, -1), 1], "padding_mode": "circular"}),
    ("conv2d", [(2, 5, 4), (1, 2, 2, 3)], {"padding": "same", "stride": 2}),
    ("conv1d", [(2, 6), (2, 2, 3)], {"padding": "full", "precision": "reproducible"}),
    ("conv_transpose1d", [(2, 4), (2, 1, 3)], {"padding": "same", "stride": 2}),
    ("conv_transpose1d", [(2, 4), (2, 1, 2)], {"padding": "same", "stride": 3}),
    ("conv_transpose1d", [(2, 4), (2, 1, 3), (1,)], {"padding": [(-1, 2)], "output_padding": 4}),
    ("max_pool2d", [(5, 5)], {"kernel_size": 2, "padding": "same"}),
    ("avg_pool1d", [(2, 9)], {"kernel_size": 2, "padding": [(0, 1)], "dilation": 2}),
    ("conv2d", [(1, 3, 4), (2, 1, 3, 3)], {"padding": 2, "padding_mode": ("zeros", "circular")}),
]


def cases(table):
    ids = [f"{name}-{number}" for number, (name, *_) in enumerate(table)]
    return pytest.mark.parametrize(("name", "shapes", "options"), table, ids=ids)


def tensors(shapes, dtype=torch.float64, place="cpu"):
    generator = torch.Generator().manual_seed(0)
    made = (torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes)
    return [tensor.to(place).requires_grad_() for tensor in made]


def with_gradients(function, inputs):
    """A function's results, then the gradients of a fixed weighted sum of the first."""
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    weights = torch.arange(results[0].numel()).reshape(results[0].shape) % 5 - 2
    return *results, *torch.autograd.grad(results[0], inputs, weights.to(results[0]))


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    """The operators that run, forwards and backwards, with their arguments."""

    def __init__(self):
        super().__init__()
        self.ours, self.pytorchs = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "gpuconv":
            self.ours.append((operator, args))
        elif "conv" in operator.name() or "pool" in operator.name():
            self.pytorchs.append(operator.name())
        return operator(*args, **(kwargs or {}))

    @property
    def names(self):
        return [operator.name().removeprefix("gpuconv::") for operator, _ in self.ours]
