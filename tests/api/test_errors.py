"""Bad arguments are refused before any work, alike on every device, with the cure."""

import numpy as np
import pytest

import gpuconv as gc
from tests.support.processes import run_python

X, W, Y = np.ones((2, 4, 6, 6)), np.ones((6, 4, 3, 3)), np.ones((2, 6, 4, 4))
IMAGE, POOLED = X[0, 0], np.ones((2, 4, 3, 3))


def refusal(error, words, function, *args, **kwargs):
    """`words` are the pieces of the message, separated by bars."""
    name = f"{function.__name__}-{words.split('|')[0]}"
    return pytest.param(error, words.split("|"), function, args, kwargs, id=name)


# fmt: off
REFUSALS = [
    refusal(ValueError, "stride|0|at least 1", gc.conv, X, W, stride=0),
    refusal(ValueError, "dilation|-1|at least 1", gc.conv, X, W, dilation=(1, -1)),
    refusal(TypeError, "stride|1.0|int", gc.conv, X, W, stride=1.0),
    refusal(TypeError, "stride|True|int", gc.conv, X, W, stride=True),
    refusal(TypeError, "stride|None|int", gc.conv, X, W, stride=None),
    refusal(TypeError, "dilation|1.|int", gc.conv, X, W, dilation=np.ones(2)),
    refusal(ValueError, "stride|(1, 1, 1)|2 spatial axes", gc.conv, X, W, stride=(1, 1, 1)),
    refusal(ValueError, "padding|'SAME'|'same'", gc.conv, X, W, padding="SAME"),
    refusal(TypeError, "padding|0.5|int", gc.conv, X, W, padding=0.5),
    refusal(ValueError, "padding|(1, 2, 3)|(before, after)", gc.conv, X, W, padding=[(1, 2, 3)]),
    refusal(ValueError, "padding|(1, 2)|[(before, after)]", gc.conv1d, [1], [1], padding=(1, 2)),
    refusal(ValueError, "padding|(-2, -2)|more padding", gc.conv, X, W, padding=-2),
    refusal(ValueError, "padding_mode|'wrap'|'circular'", gc.conv, X, W, padding_mode="wrap"),
    refusal(ValueError, "padding_mode|'reflect'|empty", gc.conv, X[..., :0], W, padding=2,
            padding_mode="reflect"),
    refusal(ValueError, "dilation 3|7 cells|has 6", gc.conv, X, W, dilation=3),
    refusal(ValueError, "groups|0|at least 1", gc.conv, X, W, groups=0),
    refusal(ValueError, "groups=4|divide|(6, 1, 3, 3)", gc.conv, X, W[:, :1], groups=4),
    refusal(ValueError, "groups=2|bare", gc.conv2d, X, W[0, 0], groups=2),
    refusal(ValueError, "6 channels|takes 4|channels_last", gc.conv, X.transpose(0, 2, 3, 1), W),
    refusal(ValueError, "4 channels|takes 6", gc.conv_transpose, X, W),
    refusal(ValueError, "x has shape (6, 6)|channels", gc.conv, IMAGE, W),
    refusal(ValueError, "weight|(3, 3)|conv2d", gc.conv, IMAGE, W[0, 0]),
    refusal(ValueError, "weight[:, None]|weight[None]|(4, 3, 3)", gc.conv2d, X, W[0]),
    refusal(ValueError, "weight|(6, 4, 3, 3)|3 axes", gc.conv1d, X, W),
    refusal(ValueError, "(0, 3)|at least one tap", gc.conv, X, W[:, :, :0]),
    refusal(ValueError, "7 spatial axes|1 to 6", gc.conv, np.ones((1,) * 8), np.ones((1,) * 9)),
    refusal(ValueError, "bias|scalar|(6,)|stride=", gc.conv, X, W, 2),
    refusal(ValueError, "bias|(4,)|(6,)", gc.conv, X, W, np.ones(4)),
    refusal(ValueError, "bias|(6,)|(4,)", gc.conv_transpose, Y, W, np.ones(6)),
    refusal(ValueError, "activation|'gelu'|'relu'", gc.conv, X, W, activation="gelu"),
    refusal(TypeError, "activation|complex128|real", gc.conv, X * 1j, W, activation="relu"),
    refusal(ValueError, "precision|'high'|'full'", gc.conv, X, W, precision="high"),
    refusal(ValueError, "algorithm|'magic'|'direct'", gc.conv, X, W, algorithm="magic"),
    refusal(TypeError, "algorithm|None|'auto'", gc.conv, X, W, algorithm=None),
    refusal(TypeError, "channels_last|'yes'|True", gc.conv, X, W, channels_last="yes"),
    refusal(TypeError, "strides", gc.conv, X, W, strides=2),
    refusal(TypeError, "weight|None|array", gc.conv, X, None),
    refusal(TypeError, "x|object|float32", gc.conv, X.astype(object), W),
    refusal(TypeError, "weight|<U1|float32", gc.conv1d, [1.0], ["a"]),
    refusal(TypeError, "x|masked|filled", gc.conv, np.ma.array(X), W),
    refusal(ValueError, "x|rectangular", gc.conv1d, [[1, 2], [3]], [1]),
    refusal(ValueError, "out|(2, 4, 6, 6)|(2, 6, 4, 4)", gc.conv, X, W, out=np.ones(X.shape)),
    refusal(ValueError, "out|read-only|writable", gc.conv, X, W, out=np.broadcast_to(Y, Y.shape)),
    refusal(ValueError, "out|broadcast", gc.conv, X, W,
            out=np.lib.stride_tricks.as_strided(Y.copy(), strides=(0, 128, 32, 8))),
    refusal(TypeError, "out|list|array", gc.conv1d, [1], [1], out=[0]),
    refusal(TypeError, "out|float64|complex128", gc.conv, X * 1j, W, out=Y.copy()),
    refusal(ValueError, "output_padding|-1|at least 0", gc.conv_transpose, Y, W, output_padding=-1),
    refusal(ValueError, "output_padding=1|'same'|numbers", gc.conv_transpose, Y, W, padding="same",
            output_padding=1),
    refusal(ValueError, "padding (3, 3)|no output", gc.conv_transpose, Y, W, padding=3),
    refusal(TypeError, "padding_mode", gc.conv_transpose, Y, W, padding_mode="reflect"),
    refusal(ValueError, "grad_output|(2, 6, 4, 4)|(2, 6, 2, 2)", gc.conv_grad_input, Y, W, X.shape,
            stride=2),
    refusal(ValueError, "grad_output|(1, 6, 4, 4)|(2, 6, 4, 4)", gc.conv_grad_weight, Y[:1], X,
            W.shape),
    refusal(ValueError, "input_shape|(6, 6)|channels", gc.conv_grad_input, Y, W, (6, 6)),
    refusal(TypeError, "input_shape|6|shape", gc.conv_grad_input, Y, W, 6),
    refusal(ValueError, "weight_shape|(3, 3)|filters", gc.conv_grad_weight, Y, X, (3, 3)),
    refusal(ValueError, "grad_output|(2, 6, 4, 4)|(2, 4, 3, 3)", gc.max_pool_grad, Y, X, (2, 2)),
    refusal(ValueError, "grad_output|(2, 4, 3, 3)|(2, 4, 2, 2)", gc.avg_pool_grad, POOLED, X.shape,
            (3, 3)),
    refusal(TypeError, "kernel_size=2|(2, 2)|max_pool2d", gc.max_pool, X, 2),
    refusal(TypeError, "kernel_size=2|(2, 2)", gc.avg_pool_grad, POOLED, X.shape, 2),
    refusal(ValueError, "kernel_size|0|at least 1", gc.avg_pool2d, X, 0),
    refusal(ValueError, "kernel_size|7 spatial axes|1 to 6", gc.max_pool, X, (1,) * 7),
    refusal(ValueError, "kernel_size|0 spatial axes|1 to 6", gc.max_pool, X, ()),
    refusal(ValueError, "x has shape (6, 6)|3 spatial axes", gc.max_pool3d, IMAGE, 2),
    refusal(ValueError, "only padding|less padding", gc.max_pool2d, X, 2, padding=2),
    refusal(ValueError, "only padding|less padding", gc.avg_pool2d, X, 2, padding=[(0, 2)]),
    refusal(TypeError, "x|complex128|abs", gc.max_pool2d, X * 1j, 2),
    refusal(TypeError, "x|complex128|abs", gc.max_pool_grad, POOLED, X * 1j, (2, 2)),
    refusal(TypeError, "ceil_mode|2|True", gc.avg_pool2d, X, 2, 2, 0, 2),
    refusal(ValueError, "divisor_override=0|non-zero", gc.avg_pool2d, X, 2, divisor_override=0),
    refusal(TypeError, "divisor_override|1.5|int", gc.avg_pool2d, X, 2, divisor_override=1.5),
]
# fmt: on


@pytest.mark.parametrize(("error", "words", "function", "args", "kwargs"), REFUSALS)
def test_refusal(device, error, words, function, args, kwargs):
    out = np.zeros(Y.shape)
    with pytest.raises(error) as called:
        function(*args, **{"out": out, **kwargs}, device=device)
    with pytest.raises(error) as explained:
        gc.explain(function, *args, **{"out": out, **kwargs}, device=device)
    assert [word for word in words if word not in str(called.value)] == [], called.value
    assert str(explained.value) == str(called.value)
    assert not out.any()


@pytest.mark.parametrize("value", [1.0, True, np.float32(1)])
def test_a_bad_value_is_refused_after_an_equal_good_one(value):
    gc.conv(X, W, stride=1)
    with pytest.raises(TypeError, match="stride"):
        gc.conv(X, W, stride=value)


def test_a_read_only_out_is_refused_after_a_writable_one():
    out = Y.copy()
    gc.conv(X, W, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        gc.conv(X, W, out=out)


def test_unknown_devices(monkeypatch):
    with pytest.raises(ValueError, match=r"device='gpu'.*'cuda'"):
        gc.conv(X, W, device="gpu")
    monkeypatch.setenv("GPUCONV_DEVICE", "gpu")
    with pytest.raises(ValueError, match=r"GPUCONV_DEVICE='gpu'.*'cuda'"):
        gc.conv(X, W)


def test_explain_takes_only_the_operations():
    with pytest.raises(TypeError, match="conv2d"):
        gc.explain(np.convolve, [1], [1])


def test_output_size_refuses_what_conv_refuses():
    with pytest.raises(ValueError, match="no window fits"):
        gc.output_size(2, 3)


def test_impossible_requests_are_refused_at_once():
    """A child that spins or allocates instead is stopped by its limits."""
    run_python("""
        import resource, numpy as np, pytest, gpuconv as gc

        x, w, far = np.ones((1, 4, 4)), np.ones((1, 1, 2, 2)), 2**31 - 1
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**29,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for call in (
            lambda: gc.conv(x, w, padding=10**12),
            lambda: gc.conv(x, w, padding=10**9, padding_mode="reflect"),
            lambda: gc.conv(x, w, dilation=10**30, padding="same"),
            lambda: gc.conv(x, w, dilation=far, padding="full"),
            lambda: gc.conv(np.ones((1,) * 8), np.ones((1,) * 9)),
            lambda: gc.conv_transpose(x, w, stride=10**9),
            lambda: gc.conv_transpose(x, w, output_padding=10**12),
            lambda: gc.conv_grad_input(x, w, (1, 10**15, 10**15)),
            lambda: gc.conv_grad_weight(x, x, (1, 1, 10**12, 10**12), padding="same"),
            lambda: gc.max_pool2d(x, 10**12),
            lambda: gc.max_pool2d(x, 10**9, stride=1, padding="full"),
            lambda: gc.max_pool2d(x, 2, stride=1, dilation=far, padding="full"),
            lambda: gc.avg_pool2d(x, 2, padding=10**9),
            lambda: gc.avg_pool_grad(x, (1, 10**15, 10**15), (2, 2)),
        ):
            pytest.raises(ValueError, call)
        pytest.raises(MemoryError, gc.conv, x, w, padding=10**6, device="cpu")

        # Huge steps with small results are possible, and as cheap as their results.
        for mode in ("zeros", "reflect", "circular"):
            options = {"padding_mode": mode, "device": "cpu"}
            for geometry in (
                {"stride": far},
                {"dilation": 10**9, "padding": "same"},
                {"stride": 10**9, "padding": 10**9},
            ):
                y = gc.conv(x, w, **geometry, **options)
                dx = gc.conv_grad_input(np.ones_like(y), w, x.shape, **geometry, **options)
                dw = gc.conv_grad_weight(np.ones_like(y), x, w.shape, **geometry, **options)
                assert y.sum() == dx.sum() == dw.sum(), (mode, geometry)
        """)
