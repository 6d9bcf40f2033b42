"""A session of a bundle, which keeps the tensors of --state between runs."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from nbuild.bundle.interface import ModelInterface
from nbuild.data.arrays import NamedArrays
from nbuild.data.schema import InputSchema, TensorSpec
from nbuild.execute.pipe import PipeProcess


class BundleSession:
    """One local process, until `close` or the end of a `with` block.

    It is not thread-safe. A run that fails leaves the state unchanged.
    """

    def __init__(
        self,
        process: PipeProcess,
        interface: ModelInterface,
        schema: InputSchema,
        outputs: Sequence[TensorSpec],
    ) -> None:
        self._process, self._interface = process, interface
        self._schema, self._outputs = schema, outputs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, inputs: Mapping[str, Any]) -> NamedArrays:
        """Run one frame, and return the outputs by name."""
        self._interface.check_state_is_zero(inputs)
        arrays = list(self._schema.convert_sample(inputs).values())
        results = self._process.run(arrays, self._schema.specs, self._outputs)
        return {spec.name: array for spec, array in zip(self._outputs, results, strict=True)}

    def reset(self) -> None:
        """Set the state to zero, and restart the random operators from the seed."""
        self._process.reset()

    def close(self) -> None:
        self._process.close()
