"""The old name of `split_k`."""

from gpuconv._core.summation import LONGEST_RUN

from .split_k import partial_sums, record_sum, sum_seconds

__all__ = ["LONGEST_RUN", "partial_sums", "record_sum", "sum_seconds"]
