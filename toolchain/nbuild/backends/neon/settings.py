"""The build's settings, with the facts about the whole graph that kernel selection depends on."""

from dataclasses import dataclass, fields
from typing import Self

from nbuild.backends.base import Settings
from nbuild.ir.dtypes import F16, F32, DType
from nbuild.ir.graph import GraphRewriter


@dataclass(frozen=True, kw_only=True)
class NeonSettings(Settings):
    backend_id: str
    total_weight_bytes: int  # of all operations, whose weights evict each other from the caches
    checks_overflow: bool  # whether any operation does; see `Op.checks_overflow`
    code_size_weight: float = 1  # multiplier of the code-size cost term

    @classmethod
    def from_graph(cls, graph: GraphRewriter, settings: Settings, backend_id: str) -> Self:
        ops = [op for op in graph if op.backend == backend_id]
        constants = {view.tensor for op in ops for view in op.inputs if view.is_constant}
        return cls(
            **{field.name: getattr(settings, field.name) for field in fields(Settings)},
            backend_id=backend_id,
            total_weight_bytes=sum(tensor.nbytes for tensor in constants),
            checks_overflow=any(op.checks_overflow for op in ops),
        )

    def get_arithmetic_type(self, stored_type: DType) -> DType:
        """Return the type in which kernels compute on floats of `stored_type`."""
        return F16 if stored_type == F16 and self.precision == "fp16" else F32
