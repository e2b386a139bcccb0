"""`gpuconv.torch` against `torch.nn.functional`, and against finite differences."""

from functools import partial

import numpy as np
import pytest

import gpuconv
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
    with_gradients,
)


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


def test_the_core_works_in_the_tensors_own_memory():
    seen = []

    def spy(*arrays, out, device):
        seen.extend(array.ctypes.data for array in (*arrays, out))

    x, y = tensors([(2, 3, 5, 5), (2, 3, 4, 4)], torch.bfloat16)
    ours._bridge.fill(spy, [x.transpose(2, 3)], y)
    assert seen == [x.data_ptr(), y.data_ptr()]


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


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: ours.conv1d(x.numpy(), w), TypeError, "input must be a tensor"),
        (lambda x, w: ours.conv1d(x, w.double()), TypeError, r"weight\.to\(input\)"),
        (lambda x, w: ours.conv1d(x, w, w.to("meta")), TypeError, r"bias\.to\(input\)"),
        (lambda x, w: ours.conv1d(x.long(), w.long()), TypeError, "float"),
        (lambda x, w: ours.avg_pool1d(x.long(), 2), TypeError, "float"),
        (lambda x, w: ours.max_pool1d(x.cfloat(), 2), TypeError, "no order"),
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
        (lambda x, w: ours.conv(x, w[0]), ValueError, "weight has shape"),
        (lambda x, w: ours.max_pool(x, 2), TypeError, "how many axes"),
        (lambda x, w: ours.adaptive_avg_pool1d(x, -1), ValueError, "output_size"),
        (lambda x, w: ours.adaptive_max_pool1d(x, (2, 2)), ValueError, "output_size"),
        (lambda x, w: ours.max_unpool1d(x, x.long() * 99, 2), ValueError, "window"),
        (lambda x, w: ours.max_unpool1d(x, x, 2), TypeError, "indices"),
        (lambda x, w: ours.max_unpool1d(x, x.long().to("meta"), 2), TypeError, "indices.to"),
        (
            lambda x, w: ours.max_unpool2d(x, x.long(), 2, output_size=[9]),
            ValueError,
            "output_size",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(1, 2, 5), torch.ones(2, 2, 3))


def test_the_core_refuses_to_drop_a_tangent_or_a_mask_and_the_cures_work():
    x, weight, forward_ad = torch.ones(1, 3), torch.ones(1, 1, 2), torch.autograd.forward_ad
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        with pytest.raises(TypeError, match=r"carries a tangent; use gpuconv\.torch, or x\.detach"):
            gpuconv.conv1d(dual, weight)
        assert forward_ad.unpack_dual(ours.conv1d(dual, weight)).tangent.tolist() == [[2, 2]]
        assert gpuconv.conv1d(dual.detach(), weight).tolist() == [[2, 2]]
    with pytest.warns(UserWarning, match="prototype"):
        masked = torch.masked.masked_tensor(x, torch.tensor([[True, True, False]]))
    for module in (gpuconv, ours):
        with pytest.raises(TypeError, match=r"(?i)masked"):
            module.conv1d(masked, weight)
        assert module.conv1d(masked.to_tensor(0), weight).tolist() == [[2, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16], ids=str)
def test_a_tensor_given_to_the_core_as_out_is_written_or_refused(dtype):
    x, out = np.arange(4.0), torch.zeros(3, 2, dtype=dtype)[:, 1]
    assert gpuconv.conv1d(x, [1, 1], out=out) is out and out.tolist() == [1, 3, 5]
    for unwritable in (torch.zeros(3, dtype=torch.cfloat).conj(), out.to("meta"), out.to_sparse()):
        with pytest.raises((TypeError, ValueError, BufferError)):
            gpuconv.conv1d(x, [1, 1], out=unwritable)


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


@everywhere
def test_the_rank_free_forms_go_beyond_three_axes(place):
    x, weight = inputs = tensors([(2, 2, 3, 4, 3, 4), (2, 2, 2, 2, 2, 2)], place=place)

    def network(module, x, weight):
        y = module.max_pool(module.conv(x, weight, padding=1), (2, 1, 2, 1))
        return module.avg_pool(module.conv_transpose(y, weight), (1, 2, 1, 2))

    expected = network(gpuconv, x.numpy(force=True), weight.numpy(force=True))
    torch.testing.assert_close(network(ours, x, weight).cpu(), torch.from_numpy(expected))
    assert torch.autograd.gradcheck(partial(network, ours), inputs, fast_mode=True)


@everywhere
@pytest.mark.parametrize(
    ("shape", "window", "output_size"),
    [
        ((2, 8), (2,), None),
        ((2, 2, 7, 5), (2,), (2, 2, 7, 5)),
        ((1, 2, 4, 7, 4), (3, 3, 1), (4, 7, 4)),
    ],
)
def test_unpooling_is_pytorchs(shape, window, output_size, place):
    rank, inputs = max(1, len(shape) - 2), tensors([shape], place=place)

    def unpooled(module, x):
        maxima, indices = getattr(module, f"max_pool{rank}d")(x, *window, return_indices=True)
        unpool = getattr(module, f"max_unpool{rank}d")
        return unpool(maxima.sin(), indices, *window, output_size=output_size)

    actual, expected = (with_gradients(partial(unpooled, module), inputs) for module in (ours, F))
    torch.testing.assert_close(actual, expected)


@everywhere
def test_unpooling_has_the_true_derivatives_where_indices_repeat(place):
    (x,), indices = (
        tensors([(2, 3)], place=place),
        torch.tensor([[1, 1, 3], [2, 2, 2]], device=place),
    )
    unpool = partial(ours.max_unpool, indices=indices, kernel_size=(3,), stride=1)
    checks = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(unpool, x, **checks)
    assert torch.autograd.gradgradcheck(lambda x: unpool(x).sin(), x, check_fwd_over_rev=True)
    torch.testing.assert_close(torch.func.jacrev(unpool)(x), torch.func.jacfwd(unpool)(x))


@pytest.mark.parametrize("box", [np.array, torch.tensor, lambda n: [np.array(n)]])
def test_a_gradient_uses_the_arguments_as_they_were_at_the_call(box):
    (x,), dilation = tensors([(1, 1, 8)]), box(2)
    y = ours.conv1d(x, x.new_ones(1, 1, 3), padding="same", dilation=dilation)
    (dilation[0] if isinstance(dilation, list) else dilation)[...] = 1
    assert torch.autograd.grad(y[0, 0, 4], x)[0].flatten().tolist() == [0, 0, 1, 0, 1, 0, 1, 0]


@everywhere
def test_a_reproducible_bias_gradient_is_summed_in_the_cores_order(place):
    x, weight, bias, grad = tensors(
        [(9, 1, 999), (2, 1, 1), (2,), (9, 2, 999)], torch.float32, place
    )
    (actual,) = torch.autograd.grad(
        ours.conv1d(x, weight, bias, precision="reproducible"), bias, grad
    )
    ones = np.ones(x.shape, "f4")
    expected = gpuconv.conv_grad_weight(
        grad.numpy(force=True), ones, weight.shape, precision="reproducible", device="cpu"
    )
    assert actual.tolist() == expected.ravel().tolist()


@everywhere
def test_the_gradient_of_max_pooling_keeps_the_indices_and_not_the_input(place):
    (x,), kept = tensors([(2, 8, 8)], place=place), []
    keep = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
    with keep, Recorder() as recorder:
        ours.max_pool2d(x, 2).sum().backward()
        ours.max_pool2d(x.detach(), 2)
    assert [(tensor.dtype, tensor.shape) for tensor in kept] == [(torch.int64, (2, 4, 4))]
    assert recorder.names == ["max_pool_with_indices", "max_pool_grad", "max_pool"]
