"""Converts the tensors that an ONNX file stores to arrays, and arrays to graph values."""

import math

import numpy as np
import onnx

from voxelith import ir
from voxelith.errors import ModelError
from voxelith.formats.values import fixed
from voxelith.functional.values import Value
from voxelith.ops.sizes import MOST_ENTRIES
from voxelith.shapes.dtypes import Array, is_float, parse_dtype
from voxelith.shapes.limits import check_rank


def to_array(tensor: onnx.TensorProto) -> Array:
    """Check a tensor against its declared shape, and return a writable copy of it."""
    where, shape = f"the tensor {tensor.name!r}", tuple(tensor.dims)
    check_rank(where, len(shape))
    dtype = parse_dtype(where, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ModelError(f"{where} is in a file that was not loaded with the model.")
    stored = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
    count = len(tensor.raw_data) / dtype.itemsize if tensor.HasField("raw_data") else len(stored)
    if min(shape, default=0) < 0 or count != math.prod(shape):
        raise ModelError(f"{where} is damaged: it has the shape {shape}, and {count:.0f} elements.")
    return np.array(onnx.numpy_helper.to_array(tensor))


def as_value(data: Array, name: str | None, is_fixed: bool = False) -> Value:
    """Return the array as a parameter, or as a fixed constant if it is part of the model's structure.

    That is so for a small array that holds integers, is a scalar, or `is_fixed`.
    """
    if data.size <= MOST_ENTRIES and (is_fixed or not is_float(data.dtype) or not data.ndim):
        return fixed(data).named(name) if name else fixed(data)
    return Value(ir.constant(data, name))
