"""NumPy dtype helpers for commands that do not load the compiler."""

from importlib import import_module

import numpy as np


def parse_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import_module("ml_dtypes")  # registers the name; importing it takes longer than most runs
    return np.dtype(name)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"
