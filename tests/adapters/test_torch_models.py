"""Whole models under `gpuconv.torch.enabled`, with no edit."""

import sys
from types import ModuleType

import pytest

from tests.support.tensors import F, Recorder, everywhere, ours, torch

nn = torch.nn


@pytest.fixture(scope="module")
def timm():
    # timm imports torchvision, whose compiled operators load only beside a CUDA build of PyTorch.
    # No model here uses them, so this leaves out the one module that insists on them.
    name = "torchvision._meta_registrations"
    sys.modules.setdefault(name, ModuleType(name))
    return pytest.importorskip("timm")


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("name", ["mobilenetv3_small_100.lamb_in1k", "convnext_atto.d2_in1k"])
def test_a_pretrained_classifier_gives_pytorchs_logits(timm, name, place):
    from PIL import Image
    from skimage.data import chelsea

    model = timm.create_model(f"hf-hub:timm/{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    cat = transform(Image.fromarray(chelsea()))[None]
    with torch.no_grad():
        expected = model(cat)
        with Recorder() as recorder, ours.enabled():
            actual = model.to(place)(cat.to(place)).cpu()
    layers = sum(isinstance(module, nn.Conv2d) for module in model.modules())
    assert recorder.names.count("conv") == layers and not recorder.pytorchs
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert actual.argmax().item() in range(281, 286)  # ImageNet's house cats.


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.middle = nn.Conv3d(1, 4, 3, padding=1), nn.Conv3d(4, 6, 3, padding=1)
        self.up, self.decode = nn.ConvTranspose3d(6, 4, 2, 2), nn.Conv3d(8, 1, 3, padding=1)

    def forward(self, x):
        skip = self.encode(x).relu()
        low = self.middle(F.max_pool3d(skip, 3, 2, 1)).relu()
        low = low + F.adaptive_avg_pool3d(F.adaptive_max_pool3d(low, 3), 1)
        return self.decode(torch.cat([skip, self.up(low)], 1))


def trained(context, place, layout=torch.contiguous_format):
    """The parameters after a few steps of learning to denoise, and the losses."""
    torch.manual_seed(0)
    model, clean, losses = UNet().to(place), torch.rand(2, 1, 8, 10, 14).to(place), []
    model.to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-5)
    for _ in range(4):
        with context:
            noisy = clean + torch.rand(clean.shape).to(place) / 8
            loss = F.mse_loss(model(noisy), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return [parameter.detach().cpu() for parameter in model.parameters()], losses


@everywhere
def test_a_unet_trains_to_the_same_bits_twice(place):
    with Recorder() as recorder:
        first, losses = trained(ours.enabled("reproducible"), place)
    assert not recorder.pytorchs and losses[-1] < losses[0]
    for layout in (torch.contiguous_format, torch.channels_last_3d):
        again, _ = trained(ours.enabled("reproducible"), place, layout)
        torch.testing.assert_close(again, first, atol=0, rtol=0)
    torch.testing.assert_close(first, trained(ours.disabled(), "cpu")[0])
