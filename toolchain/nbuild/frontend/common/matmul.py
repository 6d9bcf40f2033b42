"""Matrix multiplication with NumPy's rules for vectors."""

from nbuild.ir.builder import Builder
from nbuild.ir.tensor import View


def matmul(builder: Builder, a: View, b: View) -> View:
    if not (a.rank and b.rank):
        raise ValueError(
            f"both factors must have rank 1 or more; got shapes {list(a.shape)} and {list(b.shape)}"
        )
    if b.rank == 1:
        return matmul(builder, a, b.unsqueeze(1)).index(-1, 0)
    return builder.matmul(a.unsqueeze(0), b).index(-2, 0) if a.rank == 1 else builder.matmul(a, b)
