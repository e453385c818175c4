"""How a tensor gets into a kernel: by its address, as in Triton. The kernel sees an array.

`Tensor.numpy` would do the same, but a step hands over a thousand tensors, and with one token that
call takes longer than a small kernel's arithmetic. Nothing is checked here: see arguments.py.
"""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

Array = np.ndarray
FP32 = torch.float32
CPU = torch.device("cpu")


class TensorType(types.Array):
    """Numba's type for an array that Python gives as (address, shape, strides)."""

    def __init__(self, array: types.Array) -> None:
        super().__init__(array.dtype, array.ndim, array.layout, name=f"tensor as {array}")


register_model(TensorType)(models.ArrayModel)


@unbox(TensorType)
def _as_array(tensor: TensorType, given: Any, call: Any) -> Any:
    """Writes the instructions that fill in an array's fields as a kernel is entered."""
    context, builder = call.context, call.builder
    sizes = types.UniTuple(types.intp, tensor.ndim)
    triple = call.unbox(types.Tuple([types.intp, sizes, sizes]), given)
    address, shape, strides = cgutils.unpack_tuple(builder, triple.value)
    itemsize = cgutils.intp_t(tensor.dtype.bitwidth // 8)
    in_bytes = [builder.mul(stride, itemsize) for stride in cgutils.unpack_tuple(builder, strides)]
    array = context.make_array(tensor)(context, builder)
    context.populate_array(
        array,
        data=builder.inttoptr(address, array.data.type),
        shape=shape,
        strides=in_bytes,
        itemsize=itemsize,
        meminfo=None,  # the tensor owns the memory
    )
    return NativeValue(array._getvalue(), is_error=triple.is_error)
