"""The GPU path."""
