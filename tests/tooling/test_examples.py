"""The examples do what they say, on NumPy, on the simulator and on a GPU."""

from importlib import import_module

import numpy as np
import pytest

import gpuconv
from gpuconv._plan import tuning
from tests.support.devices import GPU, NUMPY, SLOW_GPU, SLOW_SIMULATOR, on


def example(name, *needs):
    for package in needs:
        pytest.importorskip(package)
    return import_module(f"examples.{name}")


@pytest.fixture
def xp(device):
    return import_module("cupy") if device == "cuda" else np


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def assert_close(result, expected, tolerance=1e-5):
    assert np.abs(on_host(result) - expected).max() <= tolerance * np.abs(expected).max()


def assert_is_a_picture(path):
    from matplotlib.image import imread

    assert imread(path)[..., :3].std() > 0.1


# ---- The demo.


@on(NUMPY, SLOW_SIMULATOR, GPU)
def test_the_demo_prints_its_plan_and_saves_a_picture(device, tmp_path, capsys):
    example("demo").main(["--output", str(tmp_path / "demo.png")])
    output = capsys.readouterr().out
    # With a real GPU at hand, the demo takes it whatever the fixture says.
    assert "device         cuda" in output or (device == "cpu" and "Using the CPU" in output)
    assert "(512, 512, 3) -> (256, 256, 4) -> (128, 128, 4)" in output
    assert_is_a_picture(tmp_path / "demo.png")


def test_each_of_the_demos_filters_finds_its_own_edges(device):
    demo = example("demo")
    photo = np.zeros((24, 24, 3), np.uint8)
    photo[:, 12:] = 255
    options = {"stride": 2, "channels_last": True, "device": device}
    _, pooled = demo.find_edges(photo, demo.edge_filters(), **options)
    strengths = pooled.max(axis=(0, 1))
    assert_close(strengths, strengths[0] * np.abs(np.cos(np.radians(demo.ANGLES))))


# ---- Digits.


@on(NUMPY, GPU)
def test_the_digits_are_learnt(xp):
    assert example("train_digits", "sklearn").train(xp) >= 0.97


@on(NUMPY, SLOW_SIMULATOR, GPU)
def test_the_digits_gradients_are_the_slopes_of_the_loss(xp):
    digits, rng = example("train_digits", "sklearn"), np.random.default_rng(0)
    batch = [xp.asarray(array[:4], np.float64) for array in digits.digits(rng)]
    # Noise moves the biases off zero, where blank pixels would sit on ReLU's corner.
    parameters = [p + rng.normal(0, 0.01, p.shape) for p in digits.initial_parameters(rng)]
    direction = [rng.normal(0, 1e-8, p.shape) for p in parameters]

    def at(step):
        moved = [xp.asarray(p + step * d) for p, d in zip(parameters, direction, strict=True)]
        return digits.loss_and_gradients(moved, *batch, xp)

    slope = sum(np.vdot(on_host(g), d) for g, d in zip(at(0)[1], direction, strict=True))
    assert float(at(1)[0] - at(-1)[0]) / 2 == pytest.approx(slope, rel=1e-5)


# ---- Deconvolution.


@on(NUMPY, GPU)
def test_deconvolution_sharpens_the_volume(device, tmp_path):
    arguments = ["--iterations", "20", "--output", str(tmp_path / "volume.png")]
    before, after = example("deconvolve").main(arguments + ["--gpu"] * (device == "cuda"))
    assert after < 0.7 * before
    assert_is_a_picture(tmp_path / "volume.png")


@on(NUMPY, SLOW_SIMULATOR, GPU)
def test_deconvolution_keeps_every_photon(xp):
    """Richardson-Lucy does so only with the true adjoint: a flipped kernel fails this."""
    deconvolve = example("deconvolve")
    psf = deconvolve.point_spread()
    observed = np.random.default_rng(0).uniform(1, 100, (7, 12, 13)).astype(np.float32)
    estimate = deconvolve.richardson_lucy(xp.asarray(observed), xp.asarray(psf), 2, "full")
    predicted = gpuconv.conv3d(on_host(estimate), psf, **deconvolve.BORDERS, device="cpu")
    assert predicted.sum() == pytest.approx(observed.sum(), rel=1e-5)


# ---- ResNet-18. These download the weights.


@pytest.fixture(scope="module")
def resnet():
    return example("resnet18", "huggingface_hub", "safetensors")


@pytest.fixture(scope="module")
def weights(resnet):
    return resnet.download_weights()


@pytest.fixture(scope="module")
def cat(resnet):
    return resnet.preprocess(resnet.Image.fromarray(resnet.data.chelsea()))


def our_logits(resnet, weights, image, dtype):
    layers = resnet.fold_batch_norms(weights).items()
    cast = {name: [array.astype(dtype) for array in pair] for name, pair in layers}
    return resnet.ResNet18(cast)(image.astype(dtype))


def torch_logits(weights, image):
    """The network as published, in float64, with its batch norms as layers of their own."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    state = {name: torch.tensor(array, dtype=torch.float64) for name, array in weights.items()}

    def layer(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        x = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(state[f"{norm}.{name}"] for name in names))

    x = layer(torch.tensor(image[None]), "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, 2, 1)
    for stage, index in np.ndindex(4, 2):
        block, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
        y = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        if stride == 2:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + layer(y, f"{block}.conv2", f"{block}.bn2")).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])[0].numpy()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_resnet_gives_pytorchs_logits(resnet, weights, cat, dtype):
    difference = np.abs(our_logits(resnet, weights, cat, dtype) - torch_logits(weights, cat)).max()
    print(f"largest difference of a {dtype} logit: {difference:.1e}")
    assert difference < 1e-4


@pytest.mark.slow
@on(NUMPY, SLOW_SIMULATOR)
def test_resnet_sees_a_cat(resnet, device, capsys):
    resnet.main(["--gpu"] * (device == "cuda"))
    assert capsys.readouterr().out.splitlines()[0].endswith("Egyptian cat")


@pytest.fixture(scope="module")
def distinct_layers(resnet, weights, cat):
    """One call of each shape that the network makes, with its real activations."""
    calls = {}

    def recording(function):
        def record(*args, **kwargs):
            key = repr([getattr(arg, "shape", arg) for arg in (function, *args, kwargs)])
            calls.setdefault(key, (function, args, kwargs))
            return function(*args, **kwargs)

        return record

    with pytest.MonkeyPatch.context() as patch:
        for name in ("prepare", "max_pool2d", "avg_pool2d"):
            patch.setattr(gpuconv, name, recording(getattr(gpuconv, name)))
        our_logits(resnet, weights, cat, np.float32)
    return calls


@on(SLOW_SIMULATOR, SLOW_GPU)
@pytest.mark.parametrize("algorithm", ["auto", "tune"])
def test_each_resnet_layer_gives_the_numpy_result_through_a_tuned_kernel(
    distinct_layers, xp, algorithm, monkeypatch
):
    if "simulated" in xp.__version__:  # It has no clock. So take what the model likes least.
        monkeypatch.setattr(tuning, "MOST_TIMED", 2)
        monkeypatch.setattr(tuning, "_AFFORDABLE_SECONDS", 0)
        monkeypatch.setattr(
            tuning, "measure", lambda _, one, __: (one.algorithm == "direct") - one.seconds
        )
    assert len(distinct_layers) == 18  # 15 convolutions, 2 poolings and the classifier.
    for layer, (function, args, kwargs) in distinct_layers.items():
        options, prepared = {**kwargs, "algorithm": algorithm}, function is gpuconv.prepare
        plain, x, *rest = args if prepared else (function, *args)
        on_gpu = xp.asarray(x)
        if prepared:
            operator = gpuconv.prepare(plain, on_gpu, *rest, **options)
            result, plan = operator(on_gpu), operator.plan
        else:
            result = plain(on_gpu, *rest, **options)
            plan = gpuconv.explain(plain, on_gpu, *rest, **options)
        print(plain.__name__, x.shape, "->", plan.shape, plan.configuration)
        assert plan.algorithm != "direct" and ("when timed" in plan.reason) == (
            algorithm == "tune"
        ), layer
        assert_close(result, plain(x, *rest, **kwargs, device="cpu"))
