"""e**x for the kernels. A loop that calls the C library's cannot use vector instructions."""

import math

import numpy as np

from nanoserve.kernels.cpu.compiler import inlined

LOG2_E = np.float32(1 / math.log(2))
# An fp32 number stores its exponent plus 127. So for n = -127 all the bits are 0, which is the
# number 0, and a masked score gets a weight of exactly 0.
LIMIT = np.float32(127)
# From 2**23 on, a float's lowest bits count in ones. So adding this leaves n + 127 in those bits.
TO_BITS = np.float32(2**23 + 127)
# The Taylor series of 2**f, from the highest power down.
SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


@inlined
def exp(x: np.float32) -> np.float32:
    """e**x is 2**n * 2**f, with a whole n and a small f. NaN stays NaN."""
    power = x * LOG2_E
    power = -LIMIT if power < -LIMIT else power  # one instruction, unlike np.maximum
    power = LIMIT if power > LIMIT else power
    n = np.rint(power)
    f = power - n
    two_to_the_f = SERIES[0]
    for coefficient in SERIES[1:]:
        two_to_the_f = two_to_the_f * f + coefficient
    exponent_bits = np.float32(n + TO_BITS).view(np.int32) << 23
    return np.int32(exponent_bits).view(np.float32) * two_to_the_f
