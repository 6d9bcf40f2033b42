"""The samples that one session of a bundle's program runs, and the program's options."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbuild.data.schema import TensorSpec

Arrays = Sequence[np.ndarray]  # in the order of the model's inputs or outputs


@dataclass(frozen=True)
class RunBatch:
    samples: Sequence[Arrays]
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    threads: int | None = None
    device: str | None = None
    seed: int = 0

    @property
    def is_dynamic(self) -> bool:
        """If so, its arrays may not stack, and go through `--pipe` instead of .npy files."""
        return any(spec.is_dynamic for spec in (*self.inputs, *self.outputs))

    @property
    def options(self) -> dict[str, object]:
        return {"threads": self.threads, "device": self.device, "seed": self.seed}

    @property
    def file_options(self) -> dict[str, object]:
        """The options for the files of `stack_inputs`."""
        return self.options | {"frames": self._frame_count}

    def stack_inputs(self) -> Arrays:
        if not self._frame_count:
            return self.samples[0]
        return [np.stack(arrays) for arrays in zip(*self.samples, strict=True)]

    def unstack_outputs(self, files: Arrays) -> list[Arrays]:
        """An .npy file stores bfloat16 as opaque bytes."""
        arrays = [x.view(spec.dtype) for x, spec in zip(files, self.outputs, strict=True)]
        frames = range(self._frame_count)
        return [[array[frame, ...] for array in arrays] for frame in frames] or [arrays]

    @property
    def _frame_count(self) -> int:
        return len(self.samples) if len(self.samples) > 1 else 0
