"""What threads need and Numba lacks: atomic operations, and calls by address.

An atomic operation is one that no other thread can see half done. Those here also order the
memory around them. Whatever a thread wrote before a *release* is visible to a thread that
*acquires* the value. An x86 keeps that order unasked, but an ARM does not.

The functions can only be called in a kernel, and their docstrings are all that a reader needs.
"""

import sys
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Offers this core to any other thread that waits for it. With none, it returns at once.
yield_core = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)


@intrinsic
def load_acquire(typing: Any, row: Any, index: Any) -> Any:
    """row[index]."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load_atomic(_locate(context, builder, row, given), "acquire", align=8)

    return types.int64(row, types.int64), emit


@intrinsic
def store_release(typing: Any, row: Any, index: Any, value: Any) -> Any:
    """row[index] = value."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store_atomic(given[2], _locate(context, builder, row, given), "release", align=8)

    return types.void(row, types.int64, types.int64), emit


@intrinsic
def subtract(typing: Any, row: Any, index: Any, amount: Any) -> Any:
    """row[index] -= amount, as an acquire and a release. Returns what it was before."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.atomic_rmw("sub", _locate(context, builder, row, given), given[2], "acq_rel")

    return types.int64(row, types.int64, types.int64), emit


def _locate(context: Any, builder: Any, row: Any, given: Any) -> Any:
    return builder.gep(context.make_array(row)(context, builder, given[0]).data, [given[1]])


@intrinsic
def address_of(typing: Any, value: Any) -> Any:
    """The address of a copy of `value`, which lasts until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, given[0]), cgutils.intp_t)

    return types.intp(value), emit


@intrinsic
def call_at(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the compiled function at an address, with a tuple of arguments. False if it raised."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        calls = context.call_conv
        function_type = calls.get_function_type(types.void, arguments.types)
        function = builder.inttoptr(given[0], function_type.as_pointer())
        values = cgutils.unpack_tuple(builder, given[1])
        status, _ = calls.call_function(builder, function, types.void, arguments.types, values)
        return status.is_ok

    return types.boolean(address, arguments), emit
