"""`gpuconv.torch` beside `torch.nn.functional`, through autograd and `vmap`."""

from contextlib import nullcontext
from functools import partial
from importlib import import_module

from benchmarks.pair import Noise, Pair, Suite


def beside_torch(name, shapes, call):
    """`call` takes `torch`, then our functions or PyTorch's, then the tensors."""

    def through(module, *tensors):
        return call(import_module("torch"), import_module(module), *tensors)

    peers = {"torch": partial(through, "torch.nn.functional")}
    return Pair(
        name, list(map(Noise, shapes)), partial(through, "gpuconv.torch"), peers, tensors=True
    )


def with_gradient(name, shape, layer):
    def call(torch, functions, x):
        x = x.detach().requires_grad_()
        y = layer(functions, x)
        return y.detach(), *torch.autograd.grad(y, x, y.detach())

    return beside_torch(name, [shape], call)


def unpooled(functions, x):
    maxima, indices = functions.max_pool2d(x, 2, return_indices=True)
    return functions.max_unpool2d(maxima, indices, 2, output_size=x.shape)


def per_sample_gradients(torch, functions, x, weight):
    def loss(weight, sample):
        return functions.conv2d(sample, weight, padding=1).square().sum()

    return torch.vmap(torch.func.grad(loss), (None, 0))(weight, x)


def ensemble(torch, functions, x, weights):
    return torch.vmap(partial(functions.conv2d, padding=1), (None, 0))(x, weights)


def unedited(torch, functions, x, stem, depthwise):
    layers = torch.nn.functional
    with functions.enabled() if functions is not layers else nullcontext():
        y = layers.max_pool2d(layers.conv2d(x, stem, stride=2, padding=1).relu(), 3, 2, 1)
        return layers.adaptive_avg_pool2d(layers.conv2d(y, depthwise, groups=len(stem)), 1)


MAPS = 8, 64, 57, 55

SUITES = [
    Suite(
        "torch-pooling",
        [
            with_gradient("max", MAPS, lambda f, x: f.max_pool2d(x, 3, 2, 1)),
            with_gradient("global-avg", MAPS, lambda f, x: f.adaptive_avg_pool2d(x, 1)),
            with_gradient("adaptive-avg", MAPS, lambda f, x: f.adaptive_avg_pool2d(x, 7)),
            with_gradient("adaptive-max", MAPS, lambda f, x: f.adaptive_max_pool2d(x, 7)),
            with_gradient("unpool", MAPS, unpooled),
        ],
    ),
    Suite(
        "torch-tools",
        [
            beside_torch("per-sample", [(64, 16, 16, 16), (32, 16, 3, 3)], per_sample_gradients),
            beside_torch("ensemble", [(4, 16, 28, 28), (16, 16, 16, 3, 3)], ensemble),
            beside_torch("enabled", [(8, 3, 128, 128), (32, 3, 3, 3), (32, 1, 7, 7)], unedited),
        ],
    ),
]
