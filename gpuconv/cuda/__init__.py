"""The GPU path: one module an algorithm, each recording launches of the sources in `kernels/`."""
