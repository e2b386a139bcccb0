"""Richardson-Lucy deconvolution of a synthetic 3-D microscope volume.

The point-spread function is lopsided and even-sized, and the borders reflect. Blurring with a
flipped kernel is then not the adjoint of the blur; the prepared operator's `adjoint` is.
It needs the `examples` dependency group: pip install -e . --group examples
"""

import argparse
from importlib import import_module

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track

import gpuconv

BORDERS = {"padding": "same", "padding_mode": "reflect"}


def specimen(rng, shape=(32, 96, 96)):
    """Hollow cells and bright beads on a dim background, in photons, as (z, y, x)."""
    volume, cells = np.full(shape, 10.0), np.moveaxis(np.indices(shape), 0, -1)
    for centre in rng.uniform(0, shape, (12, 3)):
        distance = np.linalg.norm(cells - centre, axis=-1)
        volume += 500 * np.exp(-(((distance - rng.uniform(7, 14)) / 0.9) ** 2))
    for centre in rng.uniform(0, shape, (80, 3)):
        volume += 1500 * np.exp(-((cells - centre) ** 2).sum(axis=-1) / 1.5)
    return volume.astype(np.float32)


def point_spread():
    """A blob with a tail, as from a misaligned lens."""
    z, y, x = np.indices((6, 10, 10))
    blob = np.exp(-((z - 2) ** 2 / 4 + (y - 4) ** 2 / 4 + (x - 3) ** 2 / 4))
    tail = np.exp(-((z - 3) ** 2 / 4 + (y - 6) ** 2 / 5 + (x - 7) ** 2 / 5))
    psf = blob + 0.6 * tail
    return (psf / psf.sum()).astype(np.float32)


def richardson_lucy(observed, psf, iterations, precision="fast"):
    """The estimate of what was blurred, on NumPy or CuPy arrays alike."""
    blur = gpuconv.prepare(gpuconv.conv3d, observed, psf, **BORDERS, precision=precision)
    # How much of each cell's light is seen. Near a reflecting border, that is not 1.
    sensitivity = blur.adjoint(np.ones_like(observed))
    estimate = observed.clip(1, None)
    for _ in track(range(iterations), "Deconvolving"):
        estimate *= blur.adjoint(observed / blur(estimate).clip(1e-6, None)) / sensitivity
    return estimate


def draw(volumes, path):
    """The middle slices of each volume, from above and from the side."""
    figure = Figure(figsize=(12, 5.8), layout="constrained")
    panels = figure.subplots(2, 3, height_ratios=(3, 1), subplot_kw={"xticks": [], "yticks": []})
    for (above, side), (title, volume) in zip(panels.T, volumes.items(), strict=True):
        above.set_title(title)
        above.imshow(volume[volume.shape[0] // 2], cmap="magma", vmin=0, vmax=700)
        side.imshow(volume[:, volume.shape[1] // 2], cmap="magma", vmin=0, vmax=700)
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="keep everything in CuPy arrays")
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--output", default="deconvolve.png")
    args = parser.parse_args(argv)
    xp = import_module("cupy" if args.gpu else "numpy")

    rng = np.random.default_rng(0)
    truth, psf = specimen(rng), point_spread()
    observed = rng.poisson(gpuconv.conv3d(truth, psf, **BORDERS)).astype(np.float32)

    restored = richardson_lucy(xp.asarray(observed), xp.asarray(psf), args.iterations)
    restored = restored.get() if args.gpu else restored

    before, after = (
        np.linalg.norm(v - truth) / np.linalg.norm(truth) for v in (observed, restored)
    )
    print(f"relative error: {before:.1%} before, {after:.1%} after")
    draw({"before": observed, "after": restored, "truth": truth}, args.output)
    print(f"Saved {args.output}")
    return before, after


if __name__ == "__main__":
    main()
