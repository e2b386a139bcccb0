"""`gpuconv.torch.enabled`: unedited models, whose every convolution and pooling must be ours."""

from contextlib import nullcontext
from functools import partial

import pytest

from tests.support.tensors import (
    SHARED,
    F,
    Recorder,
    cases,
    everywhere,
    ours,
    tensors,
    torch,
    with_gradients,
)

nn = torch.nn
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def assert_taken_over(function, inputs):
    """PyTorch's results and gradients, from none of its convolutions or poolings."""
    expected = with_gradients(function, inputs)
    with Recorder() as recorder:
        actual = with_gradients(ours.enabled()(function), inputs)
    assert recorder.ours and not recorder.pytorchs
    torch.testing.assert_close(actual, expected)


def precisions(recorder):
    names = {"full", "fast", "reproducible"}
    return [arg for _, args in recorder.ours for arg in args if type(arg) is str and arg in names]


def small_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 2, 2)
    return nn.Sequential(*layers, nn.AvgPool2d(2)).double()


@everywhere
@cases(SHARED)
def test_each_function_is_taken_over(name, shapes, options, place):
    assert_taken_over(partial(getattr(F, name), **options), tensors(shapes, place=place))


SPELLINGS = {
    "keywords": lambda x, w: F.conv2d(weight=w, input=x, padding="same"),
    "convolution": lambda x, w: torch.convolution(x, w, None, [2], [1], [1], False, [0], 1),
    "transposed": lambda x, w: torch.convolution(x, w, None, [2], [1], [1], True, [1], 1),
    "aten": lambda x, w: torch.ops.aten.conv2d.default(x, w),
    "torch.max_pool2d": lambda x, w: torch.max_pool2d(x, 2) + w.sum(),
    "with_indices": lambda x, w: F.max_pool2d_with_indices(x * w.sum(), 2),
    "aten with_indices": lambda x, w: torch.ops.aten.max_pool2d_with_indices(x * w.sum(), [2]),
    "adaptive with_indices": lambda x, w: F.adaptive_max_pool2d_with_indices(x * w.sum(), 3),
    "aten adaptive": lambda x, w: torch.ops.aten.adaptive_max_pool2d(x * w.sum(), [3, 4]),
    "unpool": lambda x, w: nn.MaxUnpool2d(2)(*F.max_pool2d_with_indices(x * w.sum(), 2), x.shape),
    "interpolate": lambda x, w: F.interpolate(x * w.sum(), (3, 4), mode="area"),
    "lp_pool2d": lambda x, w: F.lp_pool2d(x, 2, 3) + w.sum(),
    "local_response_norm": lambda x, w: F.local_response_norm(x, 2) + w.sum(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_and_functions_that_pool_inside(name):
    assert_taken_over(SPELLINGS[name], tensors([(2, 2, 7, 6), (2, 2, 3, 3)]))


def test_an_exported_model_is_taken_over():
    inputs = tensors([(2, 2, 9, 8)])
    assert_taken_over(torch.export.export(small_model(), tuple(inputs)).module(), inputs)


def test_results_can_be_viewed_wherever_pytorchs_can():
    x, weight = tensors([(2, 5, 6, 3), (4, 3, 2, 2)])
    for call in (
        lambda: F.conv1d(x[:, 0].transpose(1, 2), weight[..., 0]),
        lambda: F.conv2d(x.permute(0, 3, 1, 2), weight),
        lambda: F.conv2d(x.permute(0, 3, 2, 1), weight),
        lambda: F.conv2d(x[0].permute(2, 0, 1), weight),
        lambda: F.max_pool2d(x.permute(0, 3, 1, 2)[:, :2, 1:], 2),
    ):
        assert ours.enabled()(call)().stride() == call().stride()


def test_blocks_nest_and_an_error_restores_the_outer_one():
    pool = partial(F.avg_pool1d, torch.ones(1, 4), 2)
    with Recorder() as recorder:
        with ours.enabled(precision="fast"):
            pool()
            with pytest.raises(KeyError), ours.disabled():
                pool()
                with ours.enabled("reproducible"):
                    pool()
                    raise KeyError
            pool()
        pool()
    assert precisions(recorder) == ["fast", "reproducible", "fast"]
    assert len(recorder.pytorchs) == 2


def test_our_own_functions_keep_their_precision():
    with Recorder() as recorder, ours.enabled("fast"):
        ours.avg_pool1d(torch.ones(1, 4), 2, precision="reproducible")
    assert precisions(recorder) == ["reproducible"]


def test_a_bad_precision_is_refused_at_once():
    with pytest.raises(ValueError, match="precision='exact'"):
        ours.enabled("exact")


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: F.fractional_max_pool2d(x, 2, 2), NotImplementedError),
        (lambda x: torch.conv_tbc(x[0], x[0], x[0, 0, 0]), NotImplementedError),
        (lambda x: nn.grad.conv2d_weight(x, (1, 1, 1, 1), x), NotImplementedError),
        (lambda x: F.conv2d(x.long(), x.long()), TypeError),
        (lambda x: F.avg_pool2d(x, 2, out=torch.empty(0)), TypeError),
    ],
)
def test_a_call_that_cannot_be_taken_raises_and_its_cure_works(call, error):
    x = torch.ones(1, 1, 4, 4)
    expected = call(x)
    with ours.enabled():
        with pytest.raises(error, match=r"with gpuconv\.torch\.disabled\(\)"):
            call(x)
        with ours.disabled():
            torch.testing.assert_close(call(x), expected)


def test_one_layer_can_be_left_out():
    model, (x,) = small_model(), tensors([(2, 2, 9, 8)])
    model[0].forward = ours.disabled()(model[0].forward)
    with Recorder() as recorder, ours.enabled():
        model(x).sum().backward()
    assert recorder.pytorchs == ["aten::convolution", "aten::convolution_backward"]
    assert "conv_transpose" in recorder.names


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_are_ours_when_they_run_again(reentrant):
    model, (x,) = small_model(), tensors([(2, 2, 9, 8)])
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    with Recorder() as recorder, ours.enabled():
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert recorder.names.count("conv") >= 2 and not recorder.pytorchs
    torch.testing.assert_close(x.grad, expected)


def test_per_sample_gradients_of_an_unedited_model():
    model, (x,) = small_model(), tensors([(3, 1, 2, 9, 8)])

    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample).square().sum()

    per_sample = partial(
        torch.vmap(torch.func.grad(loss), (None, 0)), dict(model.named_parameters()), x
    )
    with Recorder() as recorder, ours.enabled():
        actual = per_sample()
    assert not recorder.pytorchs
    torch.testing.assert_close(actual, per_sample())


@pytest.mark.slow
@pytest.mark.parametrize("order", ["compiled within", "enabled within"])
def test_a_model_compiles_with_our_operators(order):
    torch.compiler.reset()
    model, inputs, seen = small_model(), tensors([(2, 2, 9, 8)]), []
    model.append(nn.LPPool2d(2, 1))
    mode = ours.enabled()

    def backend(graph, _):
        seen.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    def within(x):
        with mode:
            return model(x)

    expected = with_gradients(model, inputs)
    for compiler in (backend, "aot_eager"):
        function = model if order == "compiled within" else within
        compiled = torch.compile(function, fullgraph=True, backend=compiler)
        with mode if order == "compiled within" else nullcontext():
            actual = with_gradients(compiled, inputs)
        torch.testing.assert_close(actual, expected)
    assert sum(name.startswith("gpuconv.") for name in seen) == 5


@pytest.mark.slow
def test_a_compiled_model_follows_the_block_that_it_is_called_in():
    torch.compiler.reset()
    ran = []

    def backend(graph, _):
        words = [arg for node in graph.graph.nodes for arg in node.args if type(arg) is str]
        return lambda *inputs: ran.append(words[-1:]) or graph(*inputs)

    compiled = torch.compile(lambda x: F.avg_pool1d(x, 2), fullgraph=True, backend=backend)
    for mode in (ours.enabled(), ours.enabled("fast"), nullcontext(), ours.enabled()):
        with mode:
            compiled(torch.ones(1, 4))
    assert ran == [["full"], ["fast"], [], ["full"]]


def test_fx_traces_an_unedited_model_with_our_functions():
    with ours.enabled():
        traced = torch.fx.symbolic_trace(lambda x, w: F.max_pool1d(F.conv1d(x, w), 2))
    assert {ours.conv1d, ours.max_pool1d} <= {node.target for node in traced.graph.nodes}


@pytest.mark.slow
def test_a_layer_left_out_of_a_compiled_model_stays_pytorchs():
    torch.compiler.reset()
    model, inputs = small_model(), tensors([(2, 2, 9, 8)])
    expected = with_gradients(model, inputs)
    model[0].forward = ours.disabled()(model[0].forward)
    compiled = torch.compile(model, backend="aot_eager")
    with ours.enabled():
        compiled(*inputs)
        with torch.profiler.profile() as profile:
            actual = with_gradients(compiled, inputs)
    ran = {event.name for event in profile.events()}
    assert {"aten::_convolution", "gpuconv::conv_transpose"} <= ran
    assert not {"gpuconv::conv_grad_input", "aten::avg_pool2d"} & ran
    torch.testing.assert_close(actual, expected)
