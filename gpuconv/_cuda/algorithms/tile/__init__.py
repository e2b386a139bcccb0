"""Kernels that stage a tile and its halo in shared memory."""
