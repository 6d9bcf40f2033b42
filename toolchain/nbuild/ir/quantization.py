"""The integer form of a constant that the model dequantizes."""

from dataclasses import dataclass

import numpy as np

from nbuild.ir.dtypes import I64


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    """The real values `(values - zero_point) * scale`. The parameters broadcast to `values`."""

    values: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    def dequantize(self) -> np.ndarray:
        return np.asarray(dequantize_array(self.values, self.scale, self.zero_point), order="C")


def dequantize_array(values: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    dtype = scale.dtype if values.itemsize <= 2 else I64  # the difference is exact in either
    with np.errstate(all="ignore"):
        return (values.astype(dtype) - zero_point).astype(scale.dtype, copy=False) * scale
