"""Decodes image files, and converts pixels to the values of a model's input."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from nbuild.data.schema import TensorSpec
from nbuild.errors import NbuildError

if TYPE_CHECKING:
    from PIL import Image, ImageFile

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")

_TIFF_BITS_PER_SAMPLE = 258
_MIN_HIGH_BYTE_MAXIMUM = 64  # data of up to 14 bits in 16-bit samples stays below it

ChannelOrder = Literal["rgb", "bgr"]


@dataclass(frozen=True)
class PixelNormalization:
    """The model takes `(pixel - mean) * scale`, with channels, means and scales in `order`."""

    order: ChannelOrder = "rgb"
    mean: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1 / 255,)

    def __str__(self) -> str:
        mean, scale = (",".join(f"{x:g}" for x in values) for values in (self.mean, self.scale))
        return f"(pixel - {mean}) * {scale}, in {self.order.upper()} order"

    def compute_scale_and_bias(self, channel_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the per-channel coefficients of `pixel * scale + bias`."""
        for key, values in (("mean", self.mean), ("scale", self.scale)):
            if len(values) not in (1, channel_count) or not np.isfinite(values).all():
                raise NbuildError(
                    f"--{key} needs one finite number, or one for each of the {channel_count} "
                    f"channels; got {list(values)!r:.80}."
                )
        mean, scale = (np.broadcast_to(values, channel_count) for values in (self.mean, self.scale))
        return scale.astype(np.float32), (-mean * scale).astype(np.float32)


def find_image_axes(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the permutation of `shape` to HWC or NHWC, or None if it is not an image's."""
    if len(shape) not in (3, 4):
        return None
    *batch, first, second, last = range(len(shape))
    for channel_count in (3, 1):
        if shape[first] == channel_count and min(shape[second:]) > 1:
            return (*batch, second, last, first)
        if shape[last] == channel_count:
            return (*batch, first, second, last)
    return None


def normalize_pixels(
    pixels: np.ndarray, spec: TensorSpec, normalization: PixelNormalization
) -> np.ndarray:
    """Convert channels-last `pixels`, in the model's channel order, to a value for `spec`."""
    axes = find_image_axes(spec.shape)
    assert axes is not None
    if spec.dtype != np.uint8:
        scale, bias = normalization.compute_scale_and_bias(pixels.shape[-1])
        pixels = pixels * scale + bias
        if spec.quantization:
            input_scale, zero_point = spec.quantization
            pixels = np.clip(np.rint(pixels / np.float32(input_scale)) + zero_point, -128, 127)
        pixels = pixels.astype(spec.dtype)
    channels_last = pixels.reshape((1,) * (len(axes) - pixels.ndim) + pixels.shape)
    return np.ascontiguousarray(channels_last.transpose(np.argsort(axes).tolist()))


def fit_image_size(size: Sequence[int], bounds: Sequence[tuple[int, int]]) -> list[int]:
    """Return the size within `bounds` that is nearest to `size` in aspect ratio, then in scale."""
    axes = list(zip(size, bounds, strict=True))
    scale = min(max(1, *(low / n for n, (low, _) in axes)), *(high / n for n, (_, high) in axes))
    return [min(max(round(n * scale), low, 1), high) for n, (low, high) in axes]


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the height and the width, in the EXIF orientation."""
    from PIL import ImageOps

    with _open_image(path) as file:
        return ImageOps.exif_transpose(file).size[::-1]


def read_image(path: Path, spec: TensorSpec, normalization: PixelNormalization) -> np.ndarray:
    """Return the image as a value for `spec`: in its EXIF orientation, resized and normalized."""
    from PIL import Image, ImageOps

    axes = find_image_axes(spec.shape)
    if axes is None or not all(low <= 1 <= high for low, high in spec.bounds[:-3]):
        raise NbuildError(f"input {spec} is not one image of 1 or 3 channels. Pass an array.")
    if not (spec.is_real_valued or spec.dtype == np.uint8):
        raise NbuildError(
            f"an image needs a float, uint8 or quantized int8 input, not {spec}. Pass an array."
        )
    names = [axis.name for axis in spec.dynamic_axes if axis.index in axes[-3:-1]]
    is_square = len(set(names)) < len(names)
    with _open_image(path) as file:
        if file.mode == "F" or (file.mode == "I" and file.format == "TIFF"):
            raise NbuildError(
                f"{path} has float or signed pixels, with no white level. Pass an array."
            )
        bit_depth = _get_bit_depth(file)
        image = _reduce_to_8_bits(ImageOps.exif_transpose(file), bit_depth, path)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        image = image.convert("RGB" if spec.shape[axes[-1]] == 3 else "L")
        height, width = fit_image_size(image.size[::-1], [spec.bounds[x] for x in axes[-3:-1]])
        if is_square:
            height = width = max(height, width)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image))
    if normalization.order == "bgr":
        pixels = pixels[..., ::-1]
    return normalize_pixels(pixels, spec, normalization)


@contextmanager
def _open_image(path: Path) -> Iterator["ImageFile.ImageFile"]:
    from PIL import Image

    try:
        with Image.open(path) as file:
            yield file
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise NbuildError(f"cannot read the image {path}: {error}.") from None


def _get_bit_depth(file: "ImageFile.ImageFile") -> int:
    """Return the stored bits per sample if there are over 8. Call it before the pixels load."""
    match file.format:
        case "TIFF":
            return int(np.max(file.tag_v2.get(_TIFF_BITS_PER_SAMPLE, 1)))  # type: ignore[attr-defined]
        case "PNG":
            return 16 if any(";16" in str(tile.args) for tile in file.tile) else 8
        case "PPM":  # the decoder's arguments are a raw mode, or end in the maximum value
            arguments = file.tile[0].args or ""
            maximum = 65535 if arguments == "I;16B" else arguments[-1]
            return maximum.bit_length() if isinstance(maximum, int) else 8
    return 8


def _reduce_to_8_bits(image: "Image.Image", bit_depth: int, path: Path) -> "Image.Image":
    """Keep the high 8 bits. Reject 16-bit samples that may contain data of fewer bits, unscaled."""
    from PIL import Image

    is_expanded_from_8_bits = False
    if image.mode.startswith("I"):  # Pillow has already reduced the modes with several channels
        samples = np.asarray(image)
        is_expanded_from_8_bits = not (samples % 257).any()
        # Pillow scales every depth to 16 bits, except a TIFF's 12.
        shift = 4 if (bit_depth, image.mode) == (12, "I;16") else 8
        image = Image.fromarray((samples >> shift).astype(np.uint8))
    if bit_depth == 16 and not is_expanded_from_8_bits:
        maximum = int(np.asarray(image.convert("RGB")).max())
        if maximum < _MIN_HIGH_BYTE_MAXIMUM:
            raise NbuildError(
                f"{path} has 16-bit samples, but all are below {(maximum + 1) << 8} of 65535. It "
                "probably contains 10, 12 or 14-bit data, which would be read as almost black. "
                "Scale it to the full range, save it with 8 bits, or pass an array."
            )
    return image
