"""Finding a GPU, compiling kernels for it, and replaying their launches."""

from .device import NoGpuError, Runtime, hopeless, is_device_array, optional, require, reset

__all__ = ["NoGpuError", "Runtime", "hopeless", "is_device_array", "optional", "require", "reset"]
