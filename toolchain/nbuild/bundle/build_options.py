"""The options that a bundle stores. Each field is also an option of `nbuild build`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from nbuild.data.images import ChannelOrder, PixelNormalization
from nbuild.errors import NbuildError
from nbuild.ir.shapes import AxisBounds
from nbuild.target import MAX_CORES

_MAX_EXTENT = 2**31 - 1


@dataclass(frozen=True)
class BuildOptions:
    """With the model, the target and the arrays, these determine the bytes of a bundle."""

    name: str | None = None
    shape: dict[str, tuple[AxisBounds, ...]] = field(default_factory=dict)
    dim: dict[str, AxisBounds] = field(default_factory=dict)  # by the name of an axis
    max_extent: int | None = None  # bounds the data-dependent extents that the graph does not
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    place: dict[str, str] = field(default_factory=dict)  # glob to backend
    precision: Literal["fp32", "fp16"] = "fp32"
    threads: int | None = None
    selftest: bool = True
    state: dict[str, str] = field(default_factory=dict)  # output name to input name
    pixels: str | None = None
    # None selects the value in the model's metadata, or else the default of `PixelNormalization`.
    channels: ChannelOrder | None = None
    mean: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= MAX_CORES:
            raise NbuildError(f"threads must be from 1 to {MAX_CORES}, not {self.threads}.")
        if self.max_extent is not None and not 1 <= self.max_extent <= _MAX_EXTENT:
            raise NbuildError(f"max_extent must be from 1 to {_MAX_EXTENT}, not {self.max_extent}.")
        for key in ("inputs", "outputs", "backends"):
            names = getattr(self, key)
            if duplicates := [name for index, name in enumerate(names) if name in names[:index]]:
                raise NbuildError(f"{key} names {duplicates[0]!r} twice.")

    @property
    def model_normalization(self) -> PixelNormalization:
        """The conversion of an image to the input of the model file."""
        values: dict[str, Any] = {"order": self.channels, "mean": self.mean, "scale": self.scale}
        return PixelNormalization(**{key: x for key, x in values.items() if x is not None})

    @property
    def input_normalization(self) -> PixelNormalization:
        """The conversion of an image to the input of the bundle: with `pixels`, only its order."""
        if self.pixels is None:
            return self.model_normalization
        return PixelNormalization("bgr" if self.pixels.lower().endswith("bgr") else "rgb")
