"""Find the nuclei in a stained section of colon, with SciPy's filters and then with gpuconv's.

`find_spots` is handed the module, which is all that a change of import changes. The picture is
scikit-image's `immunohistochemistry`, from the Center for Microscopy and Molecular Imaging.
It needs the `demo` dependency group: pip install -e . --group demo
"""

import argparse
import timeit
from functools import partial

import numpy as np
import scipy.ndimage
from matplotlib.figure import Figure
from skimage import color, data, morphology

import gpuconv.ndimage

NUCLEUS = morphology.disk(12)
"""No nucleus is large enough to hold this."""
LEAST_CONTRAST = 2200


def haematoxylin():
    """The density of the blue stain, which marks nuclei, as a camera's 16-bit counts."""
    density = color.rgb2hed(data.immunohistochemistry())[..., 0]
    return np.round(density * (10_000 / density.max())).astype(np.uint16)


def find_spots(ndimage, image):
    denoised = ndimage.gaussian_filter(image, 1.5)
    flattened = ndimage.white_tophat(denoised, footprint=NUCLEUS)
    blobs = -ndimage.gaussian_laplace(flattened, 4, output=np.float32)
    peaks = blobs == ndimage.maximum_filter(blobs, size=11)
    return denoised, flattened, np.argwhere(peaks & (blobs > 0) & (flattened > LEAST_CONTRAST))


def draw(denoised, flattened, spots, path):
    figure = Figure(figsize=(15, 5.3), layout="constrained")
    panels = figure.subplots(1, 3, subplot_kw={"xticks": [], "yticks": []})
    pictures = {
        "haematoxylin, denoised": denoised,
        "background removed": flattened,
        f"{len(spots)} spots": data.immunohistochemistry(),
    }
    for panel, (title, picture) in zip(panels, pictures.items(), strict=True):
        panel.set_title(title)
        panel.imshow(picture, cmap="magma", vmax=np.percentile(picture, 99.7))
    panels[-1].scatter(*spots.T[::-1], s=70, facecolors="none", edgecolors="red", linewidths=0.7)
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="microscopy.png")
    parser.add_argument("--repeats", type=int, default=5, help="the best time of these is shown")
    args = parser.parse_args(argv)

    image, results = haematoxylin(), []
    for ndimage in (scipy.ndimage, gpuconv.ndimage):
        results.append(find_spots(ndimage, image))
        times = timeit.repeat(partial(find_spots, ndimage, image), repeat=args.repeats, number=1)
        print(f"{ndimage.__name__:16} {min(times) * 1e3:6.1f} ms, {len(results[-1][2])} spots")

    # Where the image is flat, SciPy's truncated sums can come out one count too dark.
    theirs, ours = results
    departures = ours[0].astype(int) - theirs[0]
    print(
        f"{np.count_nonzero(departures)} of {image.size} denoised pixels differ, "
        f"by at most {abs(departures).max()}; "
        f"the spots are {'the same' if np.array_equal(ours[2], theirs[2]) else 'not the same'}"
    )
    draw(*ours, args.output)
    print(f"Saved {args.output}")
    return theirs, ours


if __name__ == "__main__":
    main()
