"""`gpuconv.torch` against `torch.nn.functional`, and under PyTorch's own checkers."""

from functools import partial

import numpy as np
import pytest

import gpuconv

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


@everywhere
@cases(SHARED)
def test_results_and_gradients_are_pytorchs(name, shapes, options, place):
    for dtype in (torch.float64, torch.complex128)[: 1 + ("conv" in name)]:
        inputs = tensors(shapes, dtype, place)
        actual = with_gradients(partial(getattr(ours, name), **options), inputs)
        expected = with_gradients(partial(getattr(F, name), **options), inputs)
        torch.testing.assert_close(actual, expected)


@everywhere
@cases(OURS_ONLY)
def test_further_arguments_mean_what_they_do_in_the_core(name, shapes, options, place):
    inputs = tensors(shapes, place=place)
    expected = getattr(gpuconv, name)(*(t.detach().cpu().numpy() for t in inputs), **options)
    actual = getattr(ours, name)(*inputs, **options)
    torch.testing.assert_close(actual, torch.from_numpy(expected).to(place))


@everywhere
@cases(SHARED + OURS_ONLY)
def test_first_and_second_derivatives_match_differences(name, shapes, options, place):
    function = partial(getattr(ours, name), **options)
    for dtype in (torch.float64, torch.complex128)[: 1 + ("max" not in name)]:
        inputs = tensors(shapes, dtype, place)
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(
            function, inputs, fast_mode=True, check_fwd_over_rev=True
        )


@everywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@cases([SHARED[2], SHARED[6], SHARED[9], SHARED[13]])
def test_narrow_floats_round_once(name, shapes, options, dtype, place):
    inputs = tensors(shapes, dtype, place)
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = with_gradients(partial(getattr(F, name), **options), wide)
    actual = with_gradients(partial(getattr(ours, name), **options), inputs)
    torch.testing.assert_close(actual, [tensor.to(dtype) for tensor in expected])


@everywhere
@cases([SHARED[2], SHARED[3], SHARED[6], SHARED[9], SHARED[13]])
def test_channels_last_stays_channels_last(name, shapes, options, place):
    x, *rest = tensors(shapes, place=place)
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    function = partial(getattr(ours, name), **options)
    actual = with_gradients(function, [x.contiguous(memory_format=layout), *rest])
    expected = with_gradients(function, [x, *rest])
    torch.testing.assert_close(actual, expected)
    assert actual[0].is_contiguous(memory_format=layout)
    assert expected[0].is_contiguous()


@everywhere
def test_views_with_lazy_signs_and_repeated_cells(place):
    x, weight = tensors([(2, 1, 9), (2, 3, 2)], torch.complex128, place)
    x = x.expand(2, 3, 9)[..., ::2]
    for pair in [(x.conj(), weight), (x.conj().imag, weight.real)]:
        torch.testing.assert_close(
            with_gradients(ours.conv1d, pair), with_gradients(F.conv1d, pair)
        )


@everywhere
def test_an_empty_batch_and_integer_maxima(place):
    inputs = tensors([(0, 2, 5), (3, 2, 2), (3,)], place=place)
    expected = with_gradients(F.conv1d, inputs)
    torch.testing.assert_close(with_gradients(ours.conv1d, inputs), expected)
    labels = torch.tensor([[1, 9, 4, 2]], dtype=torch.uint8, device=place)
    torch.testing.assert_close(ours.max_pool1d(labels, 2), labels[:, 1:3])


def test_the_core_works_in_the_tensors_own_memory(monkeypatch):
    seen, run = [], gpuconv._api.dispatch.run

    def spy(describe, names, values, options, common):
        seen.extend(array.ctypes.data for array in (*values[:2], common["out"]))
        return run(describe, names, values, options, common)

    monkeypatch.setattr(gpuconv._api.dispatch, "run", spy)
    x, weight = tensors([(2, 3, 5, 5), (4, 3, 2, 2)], torch.bfloat16)
    y = ours.conv2d(x.transpose(2, 3), weight)
    assert seen == [x.data_ptr(), weight.data_ptr(), y.data_ptr()]


@everywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_narrows_convolutions_as_in_pytorch(dtype, place):
    x, weight, bias = inputs = tensors([(1, 2, 5, 5), (2, 2, 3, 3), (2,)], torch.float32, place)
    for function in (ours.conv2d, ours.conv_transpose2d):
        with torch.autocast(place, dtype):
            actual = with_gradients(function, inputs)
            assert function(x.double(), weight.double()).dtype == torch.float64
            assert function(x.to(dtype), weight, bias).dtype == dtype
        expected = with_gradients(
            lambda *given, f=function: f(*(t.to(dtype) for t in given)), inputs
        )
        torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_function_transforms():
    def transformed(module):
        def loss(weight, x):
            y = module.max_pool1d(module.conv1d(x, weight, padding=1), 2, 1)
            return module.avg_pool1d(module.conv_transpose1d(y, weight), 2).sin().sum()

        per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(weight, x)
        return per_sample, torch.func.hessian(loss)(weight, x)

    x, weight = tensors([(3, 2, 6), (2, 2, 2)])
    torch.testing.assert_close(transformed(ours), transformed(F))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_meta_tensors_inference_mode_and_vmap():
    x, weight = tensors([(3, 2, 8), (4, 2, 3)])
    assert ours.conv1d(x.to("meta"), weight.to("meta"), stride=2).shape == (3, 4, 3)
    with torch.inference_mode():
        torch.testing.assert_close(ours.conv1d(x + 0, weight), F.conv1d(x, weight))
    mapped = torch.vmap(ours.conv1d, (0, None))(x, weight)
    torch.testing.assert_close(mapped, F.conv1d(x, weight))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: ours.conv1d(x.numpy(), w), TypeError, "input must be a tensor"),
        (lambda x, w: ours.conv1d(x, w.double()), TypeError, r"weight\.to\(input\)"),
        (lambda x, w: ours.conv1d(x, w, w.to("meta")), TypeError, r"bias\.to\(input\)"),
        (lambda x, w: ours.conv1d(x.long(), w.long()), TypeError, "float"),
        (lambda x, w: ours.avg_pool1d(x.long(), 2), TypeError, "float"),
        (lambda x, w: ours.max_pool1d(x.cfloat(), 2), TypeError, "no maximum"),
        (lambda x, w: ours.conv2d(x, w), ValueError, "weight has shape"),
        (lambda x, w: ours.conv3d(x, w), ValueError, "input has shape"),
        (lambda x, w: ours.conv1d(x[:, :1], w), ValueError, "channels"),
        (lambda x, w: ours.conv1d(x, w, stride=0), ValueError, "stride"),
        (lambda x, w: ours.conv1d(x, w, padding=(1, 2)), ValueError, "padding"),
        (lambda x, w: ours.conv1d(x, w, padding=[(1, 2, 3)]), ValueError, "padding"),
        (lambda x, w: ours.conv1d(x, w, padding="half"), ValueError, "padding"),
        (lambda x, w: ours.conv1d(x, w, padding=""), ValueError, "padding"),
        (lambda x, w: ours.conv1d(x, w, dilation=9), ValueError, "no window fits"),
        (lambda x, w: ours.conv_transpose1d(x, w, groups=-1), ValueError, "groups"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(1, 2, 5), torch.ones(2, 2, 3))


def test_the_core_refuses_to_cut_a_graph():
    (x,) = tensors([(2, 5)])
    for call in (
        lambda: gpuconv.conv1d(x, [1.0]),
        lambda: gpuconv.conv1d(np.ones((2, 5)), x[0]),
        lambda: gpuconv.conv1d(np.ones((2, 5)), [1.0], out=x),
        lambda: gpuconv.max_pool1d(x, 2),
    ):
        with pytest.raises(TypeError, match=r"requires gradients; use gpuconv\.torch"):
            call()
    np.testing.assert_array_equal(gpuconv.conv1d(x.detach(), [1.0]), x.detach().numpy())


# ---- The operators, and the compiler.


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "gpuconv":
            self.calls[operator] = args
        return operator(*args, **(kwargs or {}))


@pytest.mark.slow
@everywhere
@cases([*(SHARED[i] for i in (2, 4, 9, 10, 13)), OURS_ONLY[3], OURS_ONLY[5]])
def test_opcheck_passes_each_operator_that_a_call_and_its_gradient_use(
    name, shapes, options, place
):
    x, *rest = tensors(shapes, place=place)
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    with Recorder() as recorder:
        with_gradients(partial(getattr(ours, name), **options), [x, *rest])
    assert len(recorder.calls) >= 2
    for operator, args in recorder.calls.items():
        leaves = [a.detach().requires_grad_() if torch.is_tensor(a) else a for a in args]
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


@pytest.mark.gpu
def test_work_goes_on_torchs_stream_and_waits_for_nothing():
    x, weight = (t.detach() for t in tensors([(8, 4, 64, 64), (4, 4, 3, 3)], place="cuda"))
    expected, late, stream = ours.conv2d(x, weight), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        ours.conv2d(late, weight)  # This stream's first allocations may wait.
        torch.cuda._sleep(10**9)
        actual = ours.conv2d(late.copy_(x), weight)
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
def test_tensors_on_a_gpu_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = tensors([(2, 3, 8), (4, 3, 3)], place="cuda:1")
    torch.testing.assert_close(
        with_gradients(ours.conv1d, inputs), with_gradients(F.conv1d, inputs)
    )
