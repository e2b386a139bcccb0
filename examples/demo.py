"""A strided bank of edge filters and max pooling, on a photograph, on the GPU if there is one."""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure
from skimage import data

import gpuconv

ANGLES = (0, 45, 90, 135)


def edge_filters(taps=7):
    """Derivatives of a Gaussian, one for each angle, as (filters, RGB, taps, taps)."""
    y, x = np.indices((taps, taps)) - taps // 2
    angles = np.radians(ANGLES)[:, None, None]
    slopes = (x * np.cos(angles) + y * np.sin(angles)) * np.exp(-(x**2 + y**2) / 4)
    return np.repeat(slopes[:, None], 3, axis=1).astype(np.float32)


def find_edges(photo, filters, **options):
    """`photo` is (height, width, RGB) uint8. Each step halves its height and width."""
    edges = gpuconv.conv2d(photo, filters, **options)
    pooled = gpuconv.max_pool2d(np.abs(edges), 2, channels_last=True, device=options["device"])
    return edges, pooled


def draw(photo, edges, pooled, path):
    figure = Figure(figsize=(13, 4.8), layout="constrained")
    grid = figure.add_gridspec(2, 2 + len(ANGLES))

    def panel(place, image, title, **style):
        axes = figure.add_subplot(place, title=title, xticks=[], yticks=[])
        axes.imshow(image, **style)

    panel(grid[:, :2], photo, f"photograph, {photo.shape[0]} x {photo.shape[1]}")
    peak = np.percentile(np.abs(edges), 99)
    for k, angle in enumerate(ANGLES):
        title = f"{angle}° filter, stride 2"
        panel(grid[0, 2 + k], edges[..., k], title, cmap="RdBu", vmin=-peak, vmax=peak)
        panel(grid[1, 2 + k], pooled[..., k], "max pooled, 2 x 2", cmap="magma", vmax=peak)
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="demo.png")
    args = parser.parse_args(argv)

    photo, filters = data.astronaut(), edge_filters()
    options = {"stride": 2, "padding": "same", "padding_mode": "reflect", "channels_last": True}
    try:
        plan = gpuconv.explain(gpuconv.conv2d, photo, filters, **options, device="cuda")
    except gpuconv.NoGpuError as error:
        print(f"Using the CPU ({error}).\n")
        plan = gpuconv.explain(gpuconv.conv2d, photo, filters, **options, device="cpu")
    print(plan, end="\n\n")

    for call in ("first call", "second call"):  # On a GPU, the first one compiles the kernels.
        start = time.perf_counter()
        edges, pooled = find_edges(photo, filters, **options, device=plan.device)
        print(f"{call:<14} {(time.perf_counter() - start) * 1e3:.1f} ms, NumPy in to NumPy out")
    print(f"{'shapes':<14} {photo.shape} -> {edges.shape} -> {pooled.shape}")

    draw(photo, edges, pooled, args.output)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
