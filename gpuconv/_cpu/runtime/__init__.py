"""Threads, BLAS limits, scratch memory and fast copies."""
