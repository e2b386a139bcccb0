"""Doctests import every module, but an extra's dependency may be missing."""

from importlib.util import find_spec

_NEEDS = {
    "gpuconv/torch": "torch",
    "gpuconv/dask": "dask",
    "gpuconv/_cpu/algorithms/compiled": "numba",
}
collect_ignore = [folder for folder, package in _NEEDS.items() if not find_spec(package)]
