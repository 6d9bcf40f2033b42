"""--pixels: the compiled model takes uint8 HWC pixels, and normalizes them itself.

This module has the NumPy form of that conversion and its inverse. `passes.preprocessing` has the
compiled form.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nbuild.data.arrays import NamedArrays
from nbuild.data.images import PixelNormalization, find_image_axes, normalize_pixels
from nbuild.data.schema import TensorSpec
from nbuild.errors import NbuildError
from nbuild.tables import format_suggestion

_CHANNEL_COUNTS = {"rgb": 3, "bgr": 3, "gray": 1}


@dataclass(frozen=True)
class ImagePreprocessing:
    spec: TensorSpec  # the image input, as the model file declares it
    pixel_format: str
    normalization: PixelNormalization

    @classmethod
    def from_option(
        cls, pixels: str, normalization: PixelNormalization, inputs: Sequence[TensorSpec]
    ) -> Self:
        """Select the one of `inputs` that `pixels`, which is `[NAME=]FORMAT`, applies to."""
        name, _, pixel_format = pixels.rpartition("=")
        if (pixel_format := pixel_format.lower()) not in _CHANNEL_COUNTS:
            suggestion = format_suggestion(pixel_format, _CHANNEL_COUNTS)
            raise NbuildError(f"--pixels cannot be {pixel_format!r}. {suggestion}")
        candidates = [
            spec
            for spec in inputs
            if name in ("", spec.name)
            and (spec.is_real_valued or spec.dtype == np.uint8)
            and (axes := find_image_axes(spec.shape))
            and spec.shape[axes[-1]] == _CHANNEL_COUNTS[pixel_format]
        ]
        if len(candidates) != 1:
            raise NbuildError(
                f"--pixels {pixels} needs one float, uint8 or quantized int8 input "
                f"that is an image of {_CHANNEL_COUNTS[pixel_format]} channels; "
                f"choose among several with --pixels NAME={pixel_format}. "
                f"The inputs are {', '.join(map(str, inputs))}."
            )
        (spec,) = candidates
        if not spec.is_real_valued and normalization != PixelNormalization(normalization.order):
            raise NbuildError(f"the input {spec} takes raw pixels. Omit --mean and --scale.")
        return cls(spec, pixel_format, normalization)

    @property
    def axes(self) -> tuple[int, ...]:
        """The permutation of the model's input to channels-last order."""
        return find_image_axes(self.spec.shape) or ()

    @property
    def reverses_channels(self) -> bool:
        return self.pixel_format not in ("gray", self.normalization.order)

    def compute_scale_and_bias(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the per-channel coefficients, or None if the input takes the pixels' bits.

        A uint8 input takes `pixel`, and most int8 inputs take `pixel - 128`.
        """
        if not self.spec.is_real_valued:
            return None
        channel_count = _CHANNEL_COUNTS[self.pixel_format]
        if self.spec.quantization:
            ramp = np.broadcast_to(np.arange(256)[:, None, None], (256, 1, channel_count))
            ramp_spec = replace(self.spec, shape=ramp.shape, dynamic_axes=())
            quantized = normalize_pixels(ramp.astype(np.uint8), ramp_spec, self.normalization)
            if np.array_equal(quantized, ramp - 128):
                return None
        return self.normalization.compute_scale_and_bias(channel_count)

    def apply(self, feed: NamedArrays) -> NamedArrays:
        """Convert the inputs of the compiled model to those of the model file."""
        pixels = self._reorder_channels(feed[self.spec.name])
        return feed | {self.spec.name: normalize_pixels(pixels, self.spec, self.normalization)}

    def invert(self, samples: Mapping[str, Any]) -> Mapping[str, Any]:
        """Convert samples for the model file to the nearest pixels. Return others unchanged."""
        values, shape = np.asarray(samples.get(self.spec.name)), self.spec.shape[-3:]
        input_scale, zero_point = self.spec.quantization or (0, 0)
        axes = [axis - 3 for axis in find_image_axes(shape) or ()]
        if self.spec.is_real_valued:
            is_model_input = values.dtype == np.int8 if input_scale else values.dtype.kind == "f"
        else:  # only a channels-first layout distinguishes the two
            is_model_input = tuple(shape[axis] for axis in axes) != shape
        has_model_shape = self.spec.accepts_shape((*self.spec.shape[:-3], *values.shape[-3:]))
        if not (is_model_input and has_model_shape):
            return samples
        if input_scale:
            values = (values.astype(np.float32) - zero_point) * input_scale
        values = np.moveaxis(values, axes, [-3, -2, -1])
        scale, bias = (
            self.normalization.compute_scale_and_bias(values.shape[-1])
            if self.spec.is_real_valued
            else (1, 0)
        )
        pixels = np.rint((values - bias) / scale)
        clamped = pixels.clip(0, 255)
        if not np.all(np.abs(pixels - clamped) <= np.abs(input_scale / scale)):
            raise NbuildError(
                f"the values of {self.spec.name!r} are outside the range of {self.normalization}. "
                "Check --mean and --scale, or pass uint8 pixels."
            )
        return {**samples, self.spec.name: self._reorder_channels(clamped)}

    def _reorder_channels(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[..., ::-1] if self.reverses_channels else pixels
