"""The public functions: their arguments, their arrays, and the cache of checked calls."""
