"""e**x for the kernels. A loop that calls the C library's cannot use vector instructions."""

import math

import numpy as np

from nanoserve.kernels.cpu.compiler import helper

LOG2_E = np.float32(1 / math.log(2))
LIMIT = np.float32(87)  # beyond this, e**x or its inverse is not a normal fp32 number
# The Taylor series of 2**f, from the highest power down.
SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


@helper
def exp(x: np.float32) -> np.float32:
    """e**x is 2**n * 2**f, with a whole n and a small f. NaN stays NaN."""
    clamped = x if x > -LIMIT else -LIMIT
    clamped = clamped if clamped < LIMIT else LIMIT
    n = np.rint(clamped * LOG2_E)
    f = clamped * LOG2_E - n
    two_to_the_f = np.float32(0)
    for coefficient in SERIES:
        two_to_the_f = two_to_the_f * f + coefficient
    two_to_the_n = np.int32((np.int32(n) + 127) << 23).view(np.float32)  # n, as an exponent's bits
    if x < -LIMIT:
        return np.float32(0)
    return two_to_the_n * two_to_the_f if x == x else x
