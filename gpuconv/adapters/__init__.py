"""The private parts of `gpuconv.signal`, `gpuconv.ndimage`, `gpuconv.torch` and `gpuconv.dask`."""
