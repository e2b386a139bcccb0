"""What a lazy call takes from its caller: a checked Dask array, and copies of everything else."""

from copy import deepcopy
from typing import Any

import dask.array as da
import numpy as np

from gpuconv._api.arrays import as_array
from gpuconv._cuda.runtime import is_device_array
from gpuconv._filters.devices import on_host


def checked(name: str, x: Any) -> Any:
    if hasattr(x, "dims") and hasattr(x, "chunk"):
        raise TypeError(f"{name} is an xarray object; pass its Dask array, {name}.chunk().data")
    if not isinstance(x, da.Array):
        raise TypeError(
            f"{name} is a {type(x).__name__}; it must be a Dask array, "
            f"as from dask.array.from_array({name})"
        )
    if np.isnan(x.shape).any():
        raise ValueError(
            f"{name} has chunks of unknown sizes, {x.shape}; call {name}.compute_chunk_sizes()"
        )
    plain_chunk(x._meta)
    return x


def plain_chunk(chunk: Any) -> Any:
    """A chunk as a NumPy or CuPy array. A reader's `meta` does not say if its chunks are masked."""
    if isinstance(chunk, np.ma.MaskedArray):
        raise TypeError(
            "the Dask array has masked chunks, whose mask would be ignored; pass "
            "dask.array.ma.filled(x, 0), or fill it with np.nan to mark the missing cells"
        )
    return as_array("a chunk", chunk)


def as_given(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments as they are now, on the host: the caller may change them before `compute`."""
    return {
        name: on_host(value) if is_device_array(value) else deepcopy(value)
        for name, value in arguments.items()
    }


def refuse_destination(name: str) -> TypeError:
    return TypeError(
        f"{name} cannot be an array for a lazy result; use its store or to_zarr method"
    )
