"""The inputs and expected outputs of the self-test in a bundle's program."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbuild.data.tolerance import OutputCheck


@dataclass(frozen=True)
class SelfTest:
    input_shapes: Sequence[tuple[int, ...]]
    input_tiles: Sequence[np.ndarray]  # each repeats along every axis to fill its input
    outputs: Sequence[OutputCheck]

    def list_arrays(self) -> list[np.ndarray]:
        """Return the arrays to store, in the order that bundle/program_data.c.j2 expects."""
        checks = (
            (check.indices, check.expected, check.tolerance.element_bounds)
            for check in self.outputs
        )
        return [*self.input_tiles, *(array for triple in checks for array in triple)]
