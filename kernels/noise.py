"""The definition of sampling noise, which all three back ends share.

Noise is a pure function of (seed, position, token), so there is no generator state for batching,
preemption or sleep to disturb. The host mixes seed and position into one key per logits row. The
device hashes the key with each token id:

    x = key + token * STEP;  x = (x ^ x >> 16) * MIX_1;  x = (x ^ x >> 13) * MIX_2    (32 bits)
    uniform = ((x >> 1) + 0.5) * TO_UNIFORM;  noise = -log(1 - uniform)               (exponential)

An unlikely token wins only when its `uniform` is near 0, which is where floats are finest.
"""

import numpy as np

STEP = 0x9E3779B9  # from the golden ratio
MIX_1 = 0x85EBCA6B  # these two are MurmurHash3's
MIX_2 = 0xC2B2AE35
TO_UNIFORM = (1 - 2**-24) * 2**-31  # just short of 2**-31, so that fp32 never rounds up to 1
GREEDY_BELOW = 1e-5  # a lower temperature means argmax, as in vLLM
# The noise spans a factor of e**27, so a token this far (in log-probability) below the best can
# never win. Cutting there keeps every threshold finite, and masked tokens out of the draw.
NEGLIGIBLE = -40.0


def noise_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """One int32 key per row, by SplitMix64. Seeds are uint64."""
    x = _split_mix(seeds, 1)
    x = _split_mix(x, positions.astype(np.uint64))
    return (x >> 32).astype(np.int32)


def _split_mix(x: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
    x = x + steps * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    return (x ^ (x >> 27)) * 0x94D049BB133111EB
