"""Smooth a Zarr volume that is several times larger than all its workers' memory.

It writes a volume of noise, then filters it chunk by chunk on two local worker processes, each of
which uses a GPU if it finds one. The default size takes 6 GiB of disk.
It needs the `examples` dependency group: pip install -e . --group examples
"""

import argparse
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
from dask.utils import format_bytes
from distributed import Client, progress

from gpuconv.dask import ndimage

WORKERS = 2
MEMORY_LIMIT = 512 << 20  # For each worker.
CHUNKS = (64, 128, 128)


def write(client, array, path):
    """Compute an array into a new Zarr store, with a progress bar."""
    print(f"Writing {path}")
    # Noise does not compress.
    task = client.compute(array.to_zarr(path, compute=False, compressors=None))
    progress(task, notebook=False)
    client.gather(task)
    print()


def run(folder, shape):
    with Client(
        n_workers=WORKERS,
        threads_per_worker=1,
        memory_limit=MEMORY_LIMIT,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as client:
        noise = da.random.default_rng(0).random(shape, np.float32, chunks=CHUNKS)
        memory = format_bytes(WORKERS * MEMORY_LIMIT)
        print(f"The volume takes {format_bytes(noise.nbytes)}; the workers have {memory} in all.")
        write(client, noise, folder / "volume.zarr")

        volume = da.from_zarr(folder / "volume.zarr")
        smooth = ndimage.gaussian_filter(volume, sigma=1, radius=2)
        write(client, smooth, folder / "smooth.zarr")

        before, after = (da.from_zarr(folder / f"{name}.zarr") for name in ("volume", "smooth"))
        before, after = da.compute(before.blocks[0].std(), after.blocks[0].std())
        print(f"The standard deviation of the first slab fell from {before:.3f} to {after:.3f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="keep the two volumes here")
    parser.add_argument("--shape", nargs=3, type=int, default=(3072, 512, 512), metavar="N")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        run(arguments.folder or Path(temporary), tuple(arguments.shape))


if __name__ == "__main__":
    main()
