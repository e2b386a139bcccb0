"""One block of a `passes.Filter`, as operations on whole NumPy or CuPy arrays.

`arithmetic` chooses each pass's dtype, `stages` finds the cells that it needs, and `evaluate`
writes the operations of `borders` and `windows` to a `Tape`, which each device supplies.
"""
