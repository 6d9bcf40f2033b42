"""A bundle's model/ directory: all the inputs of its build, for `verify` and `profile`."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from nbuild.bundle.build_options import BuildOptions
from nbuild.data.arrays import (
    NamedArrays,
    list_ragged_names,
    read_npz,
    stack_samples,
    unstack_samples,
    write_npz,
)
from nbuild.errors import NbuildError
from nbuild.tables import from_table, to_table
from nbuild.target import Target

MODEL_DIRECTORY = "model"
MODEL_FILE = "model.onnx"
OPTIONS_FILE = "options.json"
CONSTANTS_FILE = "constants.npz"
SAMPLES_FILE = "samples.npz"
GENERATED_FILES = (OPTIONS_FILE, CONSTANTS_FILE, SAMPLES_FILE)  # the others are copies


@dataclass(frozen=True)
class BuildSpec:
    model: Path
    target: Target
    options: BuildOptions
    constants: NamedArrays
    sample_count: int
    ragged_inputs: Sequence[str] = ()  # their shapes differ between the stored samples

    @property
    def samples_path(self) -> Path:
        return self.model.with_name(SAMPLES_FILE)

    @cached_property
    def samples(self) -> tuple[NamedArrays, ...]:
        """Read on demand, since a bundle may be published without them."""
        if not os.access(self.samples_path, os.R_OK):
            raise NbuildError(
                f"{self.samples_path} is missing or not readable. Pass inputs with --input."
            )
        arrays = read_npz(self.samples_path)
        return tuple(unstack_samples(arrays, self.sample_count, self.ragged_inputs))

    @classmethod
    def load(cls, directory: Path) -> Self:
        path = directory / OPTIONS_FILE
        try:
            table = json.loads(path.read_bytes())
            target, options, sample_count = table["target"], table["options"], table["samples"]
        except (OSError, ValueError, LookupError, TypeError):
            raise NbuildError(
                f"{path} is missing or corrupt. Delete it if it exists, and build the bundle again."
            ) from None
        return cls(
            model=directory / MODEL_FILE,
            target=from_table(Target, target, path),
            options=from_table(BuildOptions, options, path),
            constants=read_npz(directory / CONSTANTS_FILE),
            sample_count=sample_count,
            ragged_inputs=table.get("ragged_inputs", ()),
        )

    def save(
        self,
        directory: Path,
        external_data_files: Sequence[str],
        samples: Sequence[NamedArrays],
        samples_mode: int,
    ) -> None:
        """`external_data_files` are relative to the directory of the model."""
        directory.mkdir()
        shutil.copyfile(self.model, directory / MODEL_FILE)
        for name in external_data_files:
            if name in (MODEL_FILE, *GENERATED_FILES):
                raise NbuildError(
                    f"the model's external data file has the reserved name {name}. "
                    "Save the model again with another name for it."
                )
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.model.parent / name, directory / name)
        table = {"target": self.target, "options": self.options, "samples": self.sample_count}
        table["ragged_inputs"] = list_ragged_names(samples) or None
        (directory / OPTIONS_FILE).write_text(json.dumps(to_table(table), indent=1) + "\n", "utf-8")
        write_npz(directory / CONSTANTS_FILE, self.constants)
        (directory / SAMPLES_FILE).touch(samples_mode)
        write_npz(directory / SAMPLES_FILE, stack_samples(samples))
