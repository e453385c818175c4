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

# A tile of running sums is ROWS vectors of LANES floats. It should nearly fill the registers,
# which hold 512 floats with AVX-512, and 128 with AVX2 and on ARM.
ROWS, LANES = (12, 32) if "+avx512f" in _FEATURES else (6, 16)

CACHE_LINE = 16  # floats
INT = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"Vector({lanes})")
        self.lanes = lanes
        self.llvm_type = ir.VectorType(ir.FloatType(), lanes)


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm_type)


@intrinsic(prefer_literal=True)
def zero_vectors(typing: Any, count: Any, lanes: Any) -> Any:
    """`count` vectors of zeros, to index like a list. Both sizes must be constants."""
    vector = Vector(lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = cgutils.alloca_once(builder, vector.llvm_type, size=count.literal_value)
        for index in range(count.literal_value):
            builder.store(vector.llvm_type(None), builder.gep(first, [INT(index)]))
        return first

    return types.CPointer(vector)(count, lanes), emit


@intrinsic
def multiply_add(typing: Any, scalar: Any, vector: Any, total: Any) -> Any:
    """scalar * vector + total."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        repeated = _repeat(builder, arguments[0], vector.lanes)
        product = builder.fmul(repeated, arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return vector(types.float32, vector, vector), emit


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`lanes` floats from array[index] on, and zeros past the end of that row.

    Numba has no fp16, so an array of uint16 stands for one. It is widened to fp32.
    """
    vector = Vector(lanes.literal_value)
    is_fp16 = array.dtype == types.uint16
    stored = ir.VectorType(ir.HalfType(), vector.lanes) if is_fp16 else vector.llvm_type

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, room = _locate(context, builder, signature, arguments)
        address = builder.bitcast(address, stored.as_pointer())
        if is_fp16:  # only packed weights are, and their rows are whole vectors
            return builder.fpext(builder.load(address, align=2), vector.llvm_type)
        result = cgutils.alloca_once(builder, stored)
        with _if_whole(builder, room, vector) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=4), result)
            with partial:
                operands = [address, INT(4), _mask(builder, room, vector), stored(None)]
                name = f"llvm.masked.load.v{vector.lanes}f32.p0"
                builder.store(_call(builder, name, stored, operands), result)
        return builder.load(result)

    return vector(array, _indices(index), lanes), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector from array[index] on, but not past the end of that row."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, room = _locate(context, builder, signature, arguments)
        address = builder.bitcast(address, vector.llvm_type.as_pointer())
        with _if_whole(builder, room, vector) as (whole, partial):
            with whole:
                builder.store(arguments[2], address, align=4)
            with partial:
                operands = [arguments[2], address, INT(4), _mask(builder, room, vector)]
                _call(builder, f"llvm.masked.store.v{vector.lanes}f32.p0", ir.VoidType(), operands)

    return types.void(array, _indices(index), vector), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any, ahead: Any) -> Any:
    """Start fetching what lies `ahead` elements past array[index]. As a hint, it cannot fail."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, _ = _locate(context, builder, signature, arguments)
        address = builder.bitcast(builder.gep(address, [arguments[2]]), cgutils.voidptr_t)
        to_read, into_level_1, as_data = INT(0), INT(3), INT(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, to_read, into_level_1, as_data])

    return types.void(array, _indices(index), types.intp), emit


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """The larger of two floats. With a NaN it may be anything, so a loop can be vectorised."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        larger = _call(builder, "llvm.maxnum.f32", ir.FloatType(), list(arguments))
        larger.fastmath.add("nnan")
        larger.fastmath.add("nsz")
        return larger

    return types.float32(types.float32, types.float32), emit


def _indices(index: Any) -> Any:
    return types.UniTuple(types.intp, len(index))


def _locate(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any]:
    """The address of array[index], and how many elements of its row are left from there."""
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = cgutils.unpack_tuple(builder, arguments[1])
    address = cgutils.get_item_pointer(
        context, builder, array_type, array, index, boundscheck=context.enable_boundscheck
    )
    row_length = cgutils.unpack_tuple(builder, array.shape)[-1]
    return address, builder.sub(row_length, index[-1])


def _if_whole(builder: Any, room: Any, vector: Vector) -> Any:
    """A masked access is slow on some CPUs, so it is used only at a row's end."""
    return builder.if_else(builder.icmp_signed(">=", room, room.type(vector.lanes)), likely=True)


def _mask(builder: Any, room: Any, vector: Vector) -> Any:
    lane_numbers = ir.VectorType(INT, vector.lanes)(list(range(vector.lanes)))
    limit = _repeat(builder, builder.trunc(room, INT), vector.lanes)
    return builder.icmp_signed("<", lane_numbers, limit)


def _repeat(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


def _call(builder: Any, name: str, result_type: Any, operands: list[Any]) -> Any:
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, operands)
