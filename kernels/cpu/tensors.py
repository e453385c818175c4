"""How a tensor gets into a kernel: by its address, as in Triton. The kernel sees an array.

A step hands over a thousand tensors. With one token, `Tensor.numpy`, or asking in Python for each
one's address, dtype and strides, would take a tenth of the step. So a kernel's entry asks in
machine code, through DLPack, the standard by which libraries share tensors.

A kernel is for the usual case. Given another layout, shape or dtype, it raises `Unfit`, and its
caller turns to the reference. That is all that a reader of the kernels needs from this file.
"""

import ctypes
import math
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from nanoserve.kernels.arguments import check_type
from nanoserve.kernels.cpu.simd import call

Array = np.ndarray
Unfit = BufferError
FP32 = torch.float32
CPU = torch.device("cpu")
LARGE = 2**16  # elements


def empty(*shape: int) -> torch.Tensor:
    """A kernel's result. A small one is made as torch.compile makes it, in half the usual time."""
    strides = _strides_if_small(shape)
    if strides is None:
        return torch.empty(shape, dtype=FP32, device=CPU)  # warm-up sees only these
    return _empty_strided_cpu(shape, strides, FP32)


@lru_cache
def _strides_if_small(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    if math.prod(shape) >= LARGE:
        return None
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def check_types(*tensors: torch.Tensor) -> None:
    """After `Unfit`. The reference takes any layout, and broadcasts a shape or says why not."""
    for tensor in tensors:
        check_type(tensor, FP32, CPU)


# These are from dlpack.h, and `_as_array` names a DLTensor's fields.
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
SIZES = I64.as_pointer()
DL_TENSOR = ir.LiteralStructType([I64, I32, I32, I32, I8, I8, I16, SIZES, SIZES, I64])
DL_CPU = 1
DL_CODES = {types.i4: 0, types.i8: 0, types.f4: 2, types.u2: 2}  # 2 is a float: u2 stands for fp16
DL_DESCRIBE = 5  # where DLPackExchangeAPI has the function that fills a DLTensor in

_OPENER = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
_open_capsule = _OPENER(("PyCapsule_GetPointer", ctypes.pythonapi))
_functions = _open_capsule(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
binding.add_symbol("describe_tensor", _functions[DL_DESCRIBE])
binding.add_symbol("TensorClass", id(torch.Tensor))


class TensorType(types.Array):
    """Numba's type for an array that its caller gives as a tensor."""

    def __init__(self, array: types.Array) -> None:
        super().__init__(array.dtype, array.ndim, array.layout, name=f"tensor as {array}")


register_model(TensorType)(models.ArrayModel)


@unbox(TensorType)
def _as_array(kind: TensorType, tensor: Any, entry: Any) -> Any:
    """Writes a kernel's first instructions, which check the tensor and make an array of it."""
    builder = entry.builder

    def equal(value: Any, number: int) -> Any:
        return builder.icmp_signed("==", value, value.type(number))

    described = cgutils.alloca_once(builder, DL_TENSOR, zfill=True)  # left so, it fits nothing
    tensor_class = entry.pyapi.get_c_object("TensorClass")
    is_tensor = call(builder, "PyObject_IsInstance", I32, [tensor, tensor_class])
    with builder.if_then(equal(is_tensor, 1)):
        status = call(builder, "describe_tensor", I32, [tensor, described])
        with builder.if_then(builder.not_(equal(status, 0))):
            builder.store(DL_TENSOR(None), described)
    fields = cgutils.unpack_tuple(builder, builder.load(described), len(DL_TENSOR))
    address, device, _, ndim, code, bits, _, sizes, steps, offset = fields
    conditions = [
        equal(device, DL_CPU),
        equal(ndim, kind.ndim),
        equal(code, DL_CODES[kind.dtype]),
        equal(bits, kind.dtype.bitwidth),
    ]
    fits = cgutils.alloca_once_value(builder, reduce(builder.and_, conditions))

    array = entry.context.make_array(kind)(entry.context, builder)
    with builder.if_then(builder.load(fits)):
        shape = [builder.load(builder.gep(sizes, [I32(dim)])) for dim in range(kind.ndim)]
        strides = [builder.load(builder.gep(steps, [I32(dim)])) for dim in range(kind.ndim)]
        is_empty = equal(reduce(builder.mul, shape), 0)
        has_memory = builder.or_(is_empty, builder.not_(equal(address, 0)))  # a subclass may not
        builder.store(has_memory, fits)
        if kind.is_c_contig:
            builder.store(builder.and_(has_memory, _is_contiguous(builder, shape, strides)), fits)
        itemsize = I64(kind.dtype.bitwidth // 8)
        entry.context.populate_array(
            array,
            data=builder.inttoptr(builder.add(address, offset), array.data.type),
            shape=shape,
            strides=[builder.mul(stride, itemsize) for stride in strides],
            itemsize=itemsize,
            meminfo=None,  # the tensor owns the memory
        )
    is_unfit = builder.not_(builder.load(fits))
    with builder.if_then(is_unfit):
        entry.pyapi.err_set_string("PyExc_BufferError", f"This kernel needs a {kind.name}.")
    return NativeValue(array._getvalue(), is_error=is_unfit)


def _is_contiguous(builder: Any, shape: list[Any], strides: list[Any]) -> Any:
    result = cgutils.true_bit
    extent = I64(1)
    for size, stride in zip(reversed(shape), reversed(strides)):
        is_unused = builder.icmp_signed("<=", size, I64(1))  # such a dimension may have any stride
        is_packed = builder.icmp_signed("==", stride, extent)
        result = builder.and_(result, builder.or_(is_unused, is_packed))
        extent = builder.mul(extent, size)
    return result
