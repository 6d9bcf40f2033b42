"""The three operations into which `transforms.winograd` splits a convolution."""

from dataclasses import dataclass

from nbuild.backends.neon.toom_cook import WinogradAxes
from nbuild.ir.dims import Extent
from nbuild.ir.ops import Conv, Fused


@dataclass(frozen=True, eq=False, kw_only=True)
class WinogradOp(Fused):
    """The two intermediate tensors are `[N, *tiles, points * point_stride]`.

    If `is_folded`, the image is one row, and its tiles are cut into rows of a static length.
    """

    conv: Conv
    axes: WinogradAxes
    point_strides: tuple[int, int]  # of the GEMM's input and output, in elements
    is_folded: bool = False

    @property
    def point_count(self) -> int:
        return self.axes[0].point_count * self.axes[1].point_count


class WinogradInputTransform(WinogradOp):
    """B^T d B. Its output view covers the first point."""

    @property
    def kind(self) -> str:
        return "winograd_input"


class WinogradGemm(WinogradOp):
    """One matrix product for each point."""

    @property
    def kind(self) -> str:
        return "winograd_gemm"

    @property
    def multiply_adds(self) -> int:
        return self.conv.multiply_adds

    @property
    def run_time_multiply_adds(self) -> Extent:
        return self.conv.run_time_multiply_adds


class WinogradOutputTransform(WinogradOp):
    """A^T m A. Its input view covers the first point. In int8, it also adds the bias."""

    @property
    def kind(self) -> str:
        return "winograd_output"
