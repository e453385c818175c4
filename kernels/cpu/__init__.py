"""The `numba` back end: the kernels as loops, compiled for this CPU. It is optional reading."""
