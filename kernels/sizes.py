"""Arithmetic for a launch's sizes. Triton has both functions, but each call takes microseconds."""


def cdiv(total: int, part: int) -> int:
    """How many parts it takes to cover the total."""
    return (total + part - 1) // part


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
