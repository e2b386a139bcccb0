"""Classify a photograph with a pretrained ResNet-18. Every layer runs through gpuconv.

The first run downloads 47 MB of weights from the Hugging Face Hub.
It needs the `examples` dependency group: pip install -e . --group examples
"""

import argparse
import json
from importlib import import_module
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from skimage import data

import gpuconv


def download_weights():
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def download_labels():
    """ImageNet's class names. The weights' repository has none, so they come from another."""
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text(encoding="utf-8")
    return {int(index): name for index, name in json.loads(config)["id2label"].items()}


def preprocess(photo):
    """The central 95% at 224 x 224, normalised as in training, as (RGB, height, width)."""
    square = ImageOps.fit(photo.convert("RGB"), (224, 224), Image.Resampling.BICUBIC, bleed=0.025)
    scaled = (np.asarray(square) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(scaled.transpose(2, 0, 1))


def fold_batch_norms(weights):
    """A (weight, bias) pair for each layer, in float64."""
    weights = {name: array.astype(np.float64) for name, array in weights.items()}
    layers = {"fc": (weights["fc.weight"][..., None, None], weights["fc.bias"])}
    for key, weight in weights.items():
        if weight.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
            bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
            layers[name] = weight * scale[:, None, None, None], bias
    return layers


class ResNet18:
    """Takes (*batch, RGB, height, width) images of one size, as NumPy or CuPy arrays alike."""

    def __init__(self, layers, algorithm="auto"):
        self.layers, self.algorithm = layers, algorithm
        self.operators = {}

    def conv(self, name, x, **options):
        """A layer is prepared for its first input, so that its weights are packed only once."""
        if name not in self.operators:
            self.operators[name] = gpuconv.prepare(
                gpuconv.conv2d, x, *self.layers[name], algorithm=self.algorithm, **options
            )
        return self.operators[name](x)

    def __call__(self, x):
        """The logits."""
        x = self.conv("conv1", x, stride=2, padding=3, activation="relu")
        x = gpuconv.max_pool2d(x, 3, stride=2, padding=1, algorithm=self.algorithm)
        for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
            shortcut = f"{block}.downsample.0"
            stride = 2 if shortcut in self.layers else 1
            y = self.conv(f"{block}.conv1", x, stride=stride, padding=1, activation="relu")
            y = self.conv(f"{block}.conv2", y, padding=1)
            y += self.conv(shortcut, x, stride=stride) if shortcut in self.layers else x
            x = y.clip(0, None)
        x = gpuconv.avg_pool2d(x, x.shape[-2:], algorithm=self.algorithm)
        return self.conv("fc", x)[..., 0, 0]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="an image file; default: scikit-image's cat")
    parser.add_argument("--gpu", action="store_true", help="keep everything in CuPy arrays")
    parser.add_argument("--algorithm", choices=("auto", "tune"), default="auto")
    args = parser.parse_args(argv)
    xp = import_module("cupy" if args.gpu else "numpy")

    photo = Image.open(args.photo) if args.photo else Image.fromarray(data.chelsea())
    layers = {
        name: [array.astype(np.float32) for array in pair]
        for name, pair in fold_batch_norms(download_weights()).items()
    }
    logits = ResNet18(layers, args.algorithm)(xp.asarray(preprocess(photo), np.float32))

    odds = np.exp((logits - logits.max()).tolist())
    labels = download_labels()
    for index in np.argsort(-odds)[:5]:
        print(f"{odds[index] / odds.sum():6.1%}  {labels[index]}")


if __name__ == "__main__":
    main()
