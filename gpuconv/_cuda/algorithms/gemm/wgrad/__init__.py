"""Weight gradients on tensor cores, with both arrays staged once for all taps: ``wgrad.cu``."""
