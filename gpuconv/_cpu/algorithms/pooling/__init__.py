"""Pooling and its gradients, with NumPy's ufuncs."""
