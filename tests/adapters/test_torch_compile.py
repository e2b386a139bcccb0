"""`gpuconv.torch` under `torch.compile`, `torch.export` and `torch.fx`."""

import pickle
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.adapters import seeded
from tests.support.tensors import (
    OURS_ONLY,
    SHARED,
    Recorder,
    cases,
    everywhere,
    ours,
    tensors,
    torch,
    with_gradients,
)


@pytest.mark.slow
@everywhere
@cases([*(SHARED[i] for i in (2, 4, 9, 10, 13, 16, 19)), OURS_ONLY[3], OURS_ONLY[5]])
def test_opcheck_passes_each_operator_that_a_call_and_its_gradient_use(
    name, shapes, options, place
):
    x, *rest = tensors(shapes, place=place)
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    with Recorder() as recorder:
        with_gradients(partial(getattr(ours, name), **options), [x, *rest])
    assert len(recorder.ours) >= 2
    for operator, args in dict(recorder.ours).items():
        leaves = [
            a.detach().requires_grad_(a.is_floating_point()) if torch.is_tensor(a) else a
            for a in args
        ]
        torch.library.opcheck(operator, tuple(leaves))


def network(x, down, up, bias):
    x = ours.conv2d(x, down, bias, stride=2, padding="same", padding_mode="reflect").tanh()
    x = ours.max_pool2d(x, 3, 2, 1, ceil_mode=True)
    x = ours.conv_transpose2d(x, up, stride=2, padding=[(0, 1), 1], output_padding=1)
    return ours.avg_pool2d(x, 2)


WEIGHTS = [(4, 3, 3, 3), (4, 2, 3, 3), (4,)]


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_compile_makes_one_graph(layout, place):
    torch.compiler.reset()
    x, *weights = tensors([(2, 3, 12, 11), *WEIGHTS], place=place)
    inputs = [x.detach().contiguous(memory_format=layout).requires_grad_(), *weights]
    compiled = torch.compile(network, fullgraph=True)
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(network, inputs))


@pytest.mark.slow
def test_function_transforms_compile_and_a_module_exports():
    torch.compiler.reset()
    x, *weights = (tensor.detach() for tensor in tensors([(2, 3, 12, 11), *WEIGHTS]))

    class Model(torch.nn.Module):
        def forward(self, x):
            return network(x, *weights)

    def derivatives(x):
        return torch.func.jvp(model, (x,), (x,)), torch.func.grad(lambda x: model(x).sum())(x)

    model = Model()
    compiled = torch.compile(derivatives, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), derivatives(x))
    exported = torch.export.export(model, (x,)).module()
    inputs = [x.requires_grad_()]
    torch.testing.assert_close(with_gradients(exported, inputs), with_gradients(model, inputs))


@pytest.mark.slow
def test_each_function_compiles_by_itself():
    torch.compiler.reset()
    for name, shapes, options in SHARED:
        function, inputs = getattr(ours, name), tensors(shapes)
        compiled = torch.compile(function, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(*inputs, **options), function(*inputs, **options))


@pytest.mark.slow
def test_one_compilation_serves_every_size():
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    for step in range(9):
        inputs = tensors([(2 + step, 3, 20 + step, 41 - step), *WEIGHTS])
        for axis in (0, 2, 3):
            torch._dynamo.mark_dynamic(inputs[0], axis)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = with_gradients(compiled, inputs)
        torch.testing.assert_close(actual, with_gradients(network, inputs))


@pytest.mark.slow
def test_compile_with_everything_dynamic_under_autocast():
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = tensors([(2, 3, 12, 11), *WEIGHTS], torch.float32)
    with torch.autocast("cpu"):
        actual, expected = compiled(*inputs), network(*inputs)
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual, expected)


def padded_to_sixteen(x, weight):
    y = ours.conv1d(x, weight, padding=[(2, -x.shape[-1] % 16)])
    y = ours.conv_transpose1d(y, weight, stride=2, output_padding=x.shape[-1] % 2)
    return ours.max_pool1d(y, y.shape[-1] // 3)


def pooled_by_size(x, weight):
    y = ours.adaptive_max_pool1d(ours.conv1d(x, weight), x.shape[-1] // 2)
    y = ours.max_unpool1d(*ours.max_pool1d(y, 2, return_indices=True), 2, output_size=y.shape)
    return ours.adaptive_avg_pool(y, (None, x.shape[-1] // 3))


def global_average(x, weight):
    return ours.avg_pool1d(ours.conv1d(x, weight, padding=-x.shape[-1] % 16), x.shape[-1:])


@pytest.mark.slow
@pytest.mark.parametrize("function", [padded_to_sixteen, pooled_by_size, global_average])
def test_geometry_that_follows_a_dynamic_size_compiles_once(function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for step in range(12):
        inputs = tensors([(2, 2, 41 + 5 * step), (2, 2, 1)])
        torch._dynamo.mark_dynamic(inputs[0], 2)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = with_gradients(compiled, inputs)
        torch.testing.assert_close(actual, with_gradients(function, inputs))


@seeded(300)
@given(
    st.tuples(st.integers(1, 12), *[st.integers(1, 4)] * 3),
    st.sampled_from(["valid", "same", "full", "causal"]) | st.tuples(*[st.integers(-2, 3)] * 2),
    st.booleans(),
    st.integers(0, 2),
)
def test_the_sizes_of_symbols_are_the_cores(numbers, padding, ceil_mode, extra):
    size, taps, stride, dilation = numbers
    x, weight = torch.ones(1, 1, size), torch.ones(1, 1, taps)
    shared = {"stride": stride, "dilation": dilation}
    shared["padding"] = padding if isinstance(padding, str) else [padding]
    for call in (
        partial(ours.conv1d, x, weight, **shared),
        partial(ours.conv_transpose1d, x, weight, output_padding=extra, **shared),
        partial(ours.max_pool1d, x, taps, ceil_mode=ceil_mode, **shared),
    ):
        try:
            expected = call()
        except ValueError:
            continue
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ours._results, "_symbolic", lambda _: True)
            assert call().shape == expected.shape


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(tensors(WEIGHTS))

    def forward(self, x):
        y = network(x, self.weights[0], self.weights[1], self.weights[2])
        maxima, indices = ours.max_pool(input=y, kernel_size=(2, y.size(-1)), return_indices=True)
        return maxima + indices


def test_fx_records_each_call_as_one_node():
    model = Network()
    traced = torch.fx.symbolic_trace(model)
    targets = {node.target for node in traced.graph.nodes}
    assert {ours.conv2d, ours.max_pool2d, ours.conv_transpose2d, ours.max_pool} <= targets
    for shape in [(2, 3, 12, 11), (3, 9, 16)]:
        inputs = tensors([shape])
        for copy in (traced, pickle.loads(pickle.dumps(traced))):
            torch.testing.assert_close(with_gradients(copy, inputs), with_gradients(model, inputs))
