"""Finds the part that is at fault, once the whole engine has failed."""

from collections.abc import Callable

# Each Triton kernel, with the functions of the back end that go with it.
KERNELS = {
    "attention": ["plan_attention", "paged_attention"],
    "sampling": ["sample"],
    "rope": ["rope_and_write_kv"],
    "norm": ["add_rms_norm"],
    "activation": ["silu_and_mul"],
}
WITHOUT_GRAPHS = "every kernel"
NO_KERNEL = "no kernel"
PARTS = [WITHOUT_GRAPHS, NO_KERNEL, *KERNELS]


def diagnose(passes: Callable[[str], bool]) -> str:
    """`passes(part)` runs the engine without graphs, and with only that part of Triton's work."""
    if passes(WITHOUT_GRAPHS):
        return "The fault lies with the CUDA graphs: without them, every kernel passes."
    if not passes(NO_KERNEL):
        return "The fault lies with neither graphs nor Triton: the reference fails by itself."
    faulty = [f"kernels/{kernel}.py" for kernel in KERNELS if not passes(kernel)]
    if not faulty:
        return "Each Triton kernel passes alone, and they fail together, also without graphs."
    if len(faulty) == len(KERNELS):
        return "Every Triton kernel fails, and the reference passes. Suspect Triton's install."
    return f"The fault lies in {' and '.join(faulty)}. The other Triton kernels pass."
