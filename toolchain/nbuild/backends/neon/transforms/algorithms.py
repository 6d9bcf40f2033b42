"""Selects an algorithm for each operation.

Each algorithm proposes candidates: sequences of operations that compute the same result. Each
candidate's kernels are tiled, and the one with the fewest estimated cycles wins. If the model's
code would exceed the budget, the selection repeats with a higher cost for code size.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from nbuild.backends.neon.cost_model.instructions import estimate_code_bytes
from nbuild.backends.neon.cost_model.kernels import estimate_sequence_cycles
from nbuild.backends.neon.kernels.base import TiledKernel
from nbuild.backends.neon.kernels.selection import select_kernel
from nbuild.backends.neon.schedule.tiling import tile_kernel
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.sizes import average_cost
from nbuild.backends.neon.transforms.direct import propose_direct
from nbuild.backends.neon.transforms.separable_pool import propose_separable_pool
from nbuild.backends.neon.transforms.split_k import propose_split_k
from nbuild.backends.neon.transforms.winograd import propose_winograd
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Op

# It proposes nothing for an operation that it does not apply to.
Algorithm = Callable[[Op, NeonSettings], Iterable[Sequence[Op]]]

# The earlier one wins a tie.
ALGORITHMS: tuple[Algorithm, ...] = (
    propose_direct,
    propose_split_k,
    propose_winograd,
    propose_separable_pool,
)

_CODE_BUDGET_BYTES = 200 << 10
_CODE_SIZE_WEIGHTS = (1, 4, 16, 64)


def select_algorithms(graph: GraphRewriter, settings: NeonSettings) -> dict[Op, TiledKernel]:
    """Replace each operation with its best candidate, and return the new operations' kernels."""
    ops = [op for op in graph if op.backend == settings.backend_id]
    for weight in _CODE_SIZE_WEIGHTS:
        weighted_settings = replace(settings, code_size_weight=weight)
        selected = {op: _select_candidate(op, weighted_settings) for op in ops}
        kernels = {op: tiled for candidate in selected.values() for op, tiled in candidate.items()}
        if estimate_code_bytes(kernels.values()) <= _CODE_BUDGET_BYTES:
            break
    for op, candidate in selected.items():
        graph.replace(op, *candidate)
    return kernels


def _select_candidate(op: Op, settings: NeonSettings) -> dict[Op, TiledKernel]:
    candidates = [
        {part: tile_kernel(select_kernel(part, settings)) for part in parts}
        for propose in ALGORITHMS
        for parts in propose(op, settings)
    ]
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda candidate: _estimate_cost([*candidate.values()]))


def _estimate_cost(kernels: Sequence[TiledKernel]) -> float:
    return average_cost(kernels[-1].kernel.samples, partial(estimate_sequence_cycles, kernels))
