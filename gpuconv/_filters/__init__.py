"""What `gpuconv.ndimage` and `gpuconv.signal` share."""
