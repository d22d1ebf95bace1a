"""The hot loops, compiled by Numba. Each has a NumPy form beside its caller, which gives the same numbers."""
