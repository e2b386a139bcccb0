"""Doctests import every module, but an adapter's dependency may be missing."""

from importlib.util import find_spec

collect_ignore_glob = [f"gpuconv/{name}" for name in ("torch", "dask") if not find_spec(name)]
