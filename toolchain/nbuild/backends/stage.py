"""The result of lowering an operation on a backend."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbuild.ir.dims import Dim, Extent, get_bounds
from nbuild.ir.ops import Source
from nbuild.ir.tensor import View


@dataclass(frozen=True, eq=False)
class Code:
    """One C definition, rendered from a template. Definitions with equal text share one symbol.

    The template defines `{{ symbol }}` with external linkage and no prototype. It prefixes each
    function with `NB_KERNEL`, and the name of each static helper with the symbol.
    """

    name: str  # of the variant, such as conv3x3_f32_4x16; the symbol derives from it
    template: str
    params: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage:
    """One step of a plan.

    On the CPU its code is an `nb_kernel`:

        nb_status kernel(void *const *operands, void *scratch, size_t begin, size_t end)

    `operands` points at the first element of each input, then of each output. The kernel computes
    the work items in [begin, end), of `work` in all. Items are independent, and any split of
    them gives the same bits. Packed weights are constant inputs.

    A stage with run-time extents has one more operand, the table of dims, which its template gets
    as `dims_operand`. `NB_LOAD_DIMS(table)` declares the variables that a printed `Dim` reads.
    Such a stage is skipped when its outputs are empty. Its estimates are for the upper bounds.
    """

    code: Code
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    work: Extent = 1
    scratch_bytes: int = 0  # for each thread, aligned to 64
    cycles: float = 0  # a single-thread estimate, which decides the number of tasks
    multiply_adds: Extent = 0  # of the model's operation, whatever the algorithm
    needs_outlier_guard: bool = False  # it uses `FastMath.GUARDED_TRANSFORM`
    is_outlier_fallback: bool = False  # set by lowering: it runs only if that guard fails
    sources: tuple[Source, ...] = ()

    @property
    def is_dynamic(self) -> bool:
        views = self.inputs + self.outputs
        return isinstance(self.work, Dim) or not all(view.is_static for view in views)

    @property
    def output_size(self) -> Extent:
        return sum(view.size for view in self.outputs)

    @property
    def may_be_empty(self) -> bool:
        return get_bounds(self.output_size)[0] <= 0
