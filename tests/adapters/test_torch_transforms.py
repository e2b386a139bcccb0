"""`gpuconv.torch` under `torch.func` and forward mode."""

from functools import partial
from itertools import product

import pytest

from tests.support.tensors import (
    OURS_ONLY,
    SHARED,
    F,
    Recorder,
    cases,
    everywhere,
    ours,
    tensors,
    torch,
)

forward_ad = torch.autograd.forward_ad
ONE_OF_EACH = [SHARED[i] for i in (0, 1, 4, 6, 9, 10, 13, 16, 19)]


def first(function):
    """Without the indices, which have no derivative."""

    def values(*inputs):
        result = function(*inputs)
        return result[0] if isinstance(result, tuple) else result

    return values


def detached(shapes, dtype=torch.float64, place="cpu"):
    return tuple(tensor.detach() for tensor in tensors(shapes, dtype, place))


def test_function_transforms():
    def transformed(module):
        def loss(weight, x):
            y = module.max_pool1d(module.conv1d(x, weight, padding=1), 2, 1)
            return module.avg_pool1d(module.conv_transpose1d(y, weight), 2).sin().sum()

        per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(weight, x)
        return per_sample, torch.func.hessian(loss)(weight, x)

    x, weight = tensors([(3, 2, 6), (2, 2, 2)])
    torch.testing.assert_close(transformed(ours), transformed(F))


def test_meta_tensors_inference_mode_and_vmap():
    x, weight = tensors([(3, 2, 8), (4, 2, 3)])
    assert ours.conv1d(x.to("meta"), weight.to("meta"), stride=2).shape == (3, 4, 3)
    with torch.inference_mode():
        torch.testing.assert_close(ours.conv1d(x + 0, weight), F.conv1d(x, weight))
    mapped = torch.vmap(ours.conv1d, (0, None))(x, weight)
    torch.testing.assert_close(mapped, F.conv1d(x, weight))


@everywhere
@cases([*ONE_OF_EACH, *(OURS_ONLY[i] for i in (0, 2, 8))])
def test_vmap_over_any_operands_is_a_loop_in_one_call(name, shapes, options, place):
    function = first(partial(getattr(ours, name), **options))

    def with_pullback(*inputs):
        result, pullback = torch.func.vjp(function, *inputs)
        return result, *pullback(result.sin())

    stacks = detached([(3, *shape) for shape in shapes], place=place)
    with Recorder() as single:
        with_pullback(*(stack[0] for stack in stacks))
    for axes in list(product([None, 1], repeat=len(shapes)))[1:]:
        pairs = list(zip(stacks, axes, strict=True))
        looped = [
            with_pullback(*(stack[i if axis else 0] for stack, axis in pairs)) for i in range(3)
        ]
        inputs = (stack.movedim(0, axis) if axis else stack[0] for stack, axis in pairs)
        with Recorder() as mapped:
            actual = torch.vmap(with_pullback, axes)(*inputs)
        torch.testing.assert_close(
            actual, [torch.stack(each) for each in zip(*looped, strict=True)]
        )
        assert len(mapped.ours) <= len(single.ours) + ("max" in name)


def test_vmaps_nest():
    x, weight = detached([(3, 2, 4, 7), (5, 6, 2, 3)])

    def every_pair(conv1d):
        over_samples = torch.vmap(partial(conv1d, groups=2), (0, None))
        return torch.vmap(over_samples, (None, 0))(x, weight)

    torch.testing.assert_close(every_pair(ours.conv1d), every_pair(F.conv1d))


@cases(ONE_OF_EACH)
def test_a_tangent_of_a_tangent_is_not_left_out(name, shapes, options):
    inputs = detached(shapes)

    def second_derivative(module):
        function = first(partial(getattr(module, name), **options))

        def derivative(*inputs):
            return torch.func.jvp(lambda *given: function(*map(torch.sin, given)), inputs, inputs)[
                1
            ]

        return torch.func.jvp(derivative, inputs, inputs)[1], torch.func.grad(
            lambda *given: derivative(*given).square().sum()
        )(*inputs)

    torch.testing.assert_close(second_derivative(ours), second_derivative(F))


@pytest.mark.parametrize("dual", range(3))
def test_an_operand_with_no_tangent_adds_no_nan(dual):
    inputs = [torch.ones(1, 1, 4), torch.ones(1, 1, 2), torch.ones(1)]
    inputs[dual][..., 0] = torch.inf
    inputs[0][..., 0] = torch.inf if dual != 1 else 1
    with forward_ad.dual_level():
        inputs[dual] = forward_ad.make_dual(inputs[dual], torch.ones_like(inputs[dual]))
        tangent = forward_ad.unpack_dual(ours.conv1d(*inputs)).tangent
    assert tangent.flatten().tolist() == [1 if dual == 2 else 2] * 3


class Shortcut(torch.nn.Module):
    """The shortcut gives the result a tangent even if the layer's own were dropped."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, weight):
        y = self.function.conv1d(x, weight, padding=1)
        y = self.function.conv_transpose1d(self.function.max_pool1d(y, 3, 1, 1), weight, padding=1)
        return self.function.avg_pool1d(y, 3, 1, 1) + x


@pytest.mark.parametrize("capture", ["export", "decomposed export", "make_fx"])
def test_a_captured_program_has_every_transform(capture):
    inputs = detached([(2, 2, 6), (2, 2, 3)])
    if capture == "make_fx":
        captured = torch.fx.experimental.proxy_tensor.make_fx(Shortcut(ours))(*inputs)
    else:
        program = torch.export.export(Shortcut(ours), inputs)
        captured = (program if capture == "export" else program.run_decompositions({})).module()

    def derivatives(model):
        with forward_ad.dual_level():
            dual = model(*(forward_ad.make_dual(tensor, tensor.cos()) for tensor in inputs))
            tangent = forward_ad.unpack_dual(dual).tangent
        jacobians = torch.func.jacrev(model, (0, 1)), torch.func.jacfwd(model, (0, 1))
        return tangent, *(jacobian(*inputs) for jacobian in jacobians)

    torch.testing.assert_close(derivatives(captured), derivatives(Shortcut(F)))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_jacobians(strategy):
    x, weight = detached([(2, 6), (2, 2, 3)])

    def jacobian(module, **options):
        def function(x):
            return module.max_pool1d(module.conv1d(x, weight), 2)

        return torch.autograd.functional.jacobian(function, x, **options)

    torch.testing.assert_close(jacobian(ours, vectorize=True, strategy=strategy), jacobian(F))
