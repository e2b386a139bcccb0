"""The implicit GEMM, on multiply-adds and on tensor cores."""
