"""Vectors for Numba: a few floats that one instruction works on at once, as a tile is in Triton.

Numba vectorises a simple loop by itself. It cannot keep a block of running sums in registers, and
a matrix product's speed depends on that. The functions here can only be called in a kernel.
Each writes a few instructions for LLVM, which fits them to this CPU. Their docstrings are all that
a reader of the kernels needs.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, registry
from numba.extending import intrinsic, models, register_model

_TRIPLE, _, _FEATURES = registry.cpu_target.target_context.codegen().magic_tuple()
CAN_WIDEN_FP16 = "+f16c" in _FEATURES or _TRIPLE.startswith(("aarch64", "arm64"))

# With AVX-512, a core has 32 registers of 16 floats. With AVX2 it has 16 registers of 8, and on ARM
# as many floats in narrower ones.
HAS_AVX512 = "+avx512f" in _FEATURES
LANES = 16 if HAS_AVX512 else 8
CACHE_LINE = 16  # floats
L1, L2 = 3, 2  # LLVM's numbers for a core's nearest cache, and for the next
NON_TEMPORAL = 0  # as L1, for data that is read once and need not be kept

INT = ir.IntType(32)
TO_READ, AS_DATA = INT(0), INT(1)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
HALVES = ir.VectorType(ir.HalfType(), LANES)


class Vector(types.Type):
    """LANES floats, as Numba's type."""


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, FLOATS)


VECTOR = Vector("Vector")


@intrinsic(prefer_literal=True)
def zero_vectors(typing: Any, count: Any) -> Any:
    """`count` vectors of zeros, to index like a list. The count must be a constant."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = cgutils.alloca_once(builder, FLOATS, size=count.literal_value)
        for index in range(count.literal_value):
            builder.store(FLOATS(None), builder.gep(first, [INT(index)]))
        return first

    return types.CPointer(VECTOR)(count), emit


@intrinsic
def multiply_add(typing: Any, scalar: Any, vector: Any, total: Any) -> Any:
    """scalar * vector + total."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(_repeat(builder, arguments[0]), arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return VECTOR(types.float32, VECTOR, VECTOR), emit


@intrinsic
def load(typing: Any, array: Any, index: Any, ahead: Any) -> Any:
    """The vector that lies `ahead` elements past array[index] in memory, even past the row's end.

    Numba has no fp16, so an array of uint16 stands for one. It is widened to fp32.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype == types.float32:
            return builder.load(_locate(context, builder, signature, arguments, FLOATS), align=4)
        halves = builder.load(_locate(context, builder, signature, arguments, HALVES), align=2)
        return builder.fpext(halves, FLOATS)

    return VECTOR(array, _indices(index), types.intp), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, ahead: Any, vector: Any) -> Any:
    """Write a vector `ahead` elements past array[index], but not past the end of that row."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _locate(context, builder, signature, arguments, FLOATS)
        shape = context.make_array(array)(context, builder, arguments[0]).shape
        row_length = cgutils.unpack_tuple(builder, shape)[-1]
        column = builder.add(cgutils.unpack_tuple(builder, arguments[1])[-1], arguments[2])
        room = builder.sub(row_length, column)
        fits = builder.icmp_signed(">=", room, room.type(LANES))
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                builder.store(arguments[3], address, align=4)
            with partial:  # a masked store is slow on some CPUs, so it is only for a row's end
                operands = [arguments[3], address, INT(4), _mask(builder, room)]
                call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), operands)

    return types.void(array, _indices(index), types.intp, VECTOR), emit


@intrinsic(prefer_literal=True)
def prefetch(typing: Any, array: Any, index: Any, ahead: Any, cache: Any) -> Any:
    """Start fetching what lies `ahead` elements past array[index] into a cache. It cannot fail."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _locate(context, builder, signature, arguments, ir.IntType(8))
        operands = [address, TO_READ, INT(cache.literal_value), AS_DATA]
        call(builder, "llvm.prefetch.p0", ir.VoidType(), operands)

    return types.void(array, _indices(index), types.intp, cache), emit


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """The larger of two floats. With a NaN it may be anything, so a loop can be vectorised."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call(builder, "llvm.maxnum.f32", ir.FloatType(), arguments, flags=["nnan", "nsz"])

    return types.float32(types.float32, types.float32), emit


def _indices(index: Any) -> Any:
    return types.UniTuple(types.intp, len(index))


def _locate(context: Any, builder: Any, signature: Any, arguments: Any, holding: Any) -> Any:
    """The address that is `ahead` elements past array[index]: the first three arguments."""
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = cgutils.unpack_tuple(builder, arguments[1])
    address = cgutils.get_item_pointer(
        context, builder, array_type, array, index, boundscheck=context.enable_boundscheck
    )
    return builder.bitcast(builder.gep(address, [arguments[2]]), holding.as_pointer())


def _mask(builder: Any, room: Any) -> Any:
    lane_numbers = ir.VectorType(INT, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lane_numbers, _repeat(builder, builder.trunc(room, INT)))


def _repeat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, LANES)(None))


def call(builder: Any, name: str, result_type: Any, operands: Any, flags: Any = ()) -> Any:
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, operands, fastmath=flags)
