"""The matrices of Winograd's minimal filtering F(m, r) along one axis, by Toom-Cook.

A correlation of r taps with n = m + r - 1 inputs gives m outputs as

    y = A^T ((G g) * (B^T d))

with n multiplications instead of m * r. G evaluates the filter polynomial at n points: zero, pairs
of opposite points, and infinity. The two points of a pair share their even and odd parts, which
halves the work of B^T and A^T, the transforms that run at inference time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial.polynomial import polyder, polyfromroots, polyval

LinearTerms = Sequence[tuple[float, str]]  # (coefficient, value)
Combine = Callable[[LinearTerms], str]  # returns the value of a linear combination


@dataclass(frozen=True)
class WinogradTransform:
    tap_count: int
    positive_points: tuple[float, ...]  # empty for the identity, on an axis with one tap
    # An integer G is scaled by `gain`. To fit 16 bits, its row for infinity is divided by
    # `infinity_scale`, which A^T multiplies back.
    gain: int = 1
    infinity_scale: int = 1

    def __str__(self) -> str:
        return f"F({self.output_count},{self.tap_count})"

    @property
    def point_count(self) -> int:
        return 2 * len(self.positive_points) + 2 if self.positive_points else 1

    @property
    def output_count(self) -> int:
        return self.point_count - self.tap_count + 1

    def compute_filter_matrix(self) -> np.ndarray:
        """Return G, `[points, taps]`."""
        if not self.positive_points:
            return np.ones((1, 1))
        finite = np.array([0, *(sign * a for a in self.positive_points for sign in (1, -1))])
        slopes = polyval(finite, polyder(polyfromroots(finite)))
        rows = np.vander(finite, self.tap_count, increasing=True) * self.gain / slopes[:, None]
        return np.vstack([rows, np.eye(self.tap_count)[-1] * self.gain / self.infinity_scale])

    def transform_input(self, values: Sequence[str], combine: Combine) -> list[str]:
        """Return B^T `values`."""
        if not self.positive_points:
            return list(values)

        def apply_polynomial(roots: tuple[float, ...], operands: Sequence[str]) -> str:
            return combine(list(zip(_expand_even_polynomial(roots), operands, strict=False)))

        results = [apply_polynomial(self.positive_points, values[0::2])]
        for point in self.positive_points:
            others = tuple(other for other in self.positive_points if other != point)
            even = apply_polynomial(others, values[2::2])
            odd = apply_polynomial(others, values[1::2])
            results += (combine([(1, even), (sign * point, odd)]) for sign in (1, -1))
        return [*results, apply_polynomial(self.positive_points, values[1::2])]

    def transform_output(self, values: Sequence[str], combine: Combine) -> list[str]:
        """Return A^T `values`."""
        if not self.positive_points:
            return list(values)
        pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
        even_odd = [[combine([(1, a), (sign, b)]) for a, b in pairs] for sign in (1, -1)]
        results = []
        for power in range(self.output_count):
            coefficients = (point**power for point in self.positive_points)
            terms = list(zip(coefficients, even_odd[power % 2], strict=True))
            if power == 0:
                terms.append((1, values[0]))
            if power == self.output_count - 1:
                terms.append((self.infinity_scale, values[-1]))
            results.append(combine(terms))
        return results


WinogradAxes = tuple[WinogradTransform, WinogradTransform]  # vertical, horizontal


@cache
def _expand_even_polynomial(roots: tuple[float, ...]) -> tuple[float, ...]:
    """Return the coefficients of 1, x^2, x^4, ... in the product of each `x^2 - root^2`."""
    return tuple(polyfromroots(np.square(roots)).tolist())


def list_float_transforms(tap_count: int) -> list[WinogradTransform]:
    if tap_count == 1:
        return [WinogradTransform(1, ())]
    # The points 5/8 and 3/2 have a third of the rounding error of the usual 1 and 2.
    transforms = (WinogradTransform(tap_count, points) for points in [(1,), (0.625, 1.5)])
    return [transform for transform in transforms if transform.output_count > 1]


def list_long_transforms(tap_count: int) -> list[WinogradTransform]:
    """For float32 along one axis only. Eight points have less error than six on both axes.

    Ten have up to 1.8 times that error, so only filters that gain little from eight take them.
    """
    points = [(0.5, 1, 2), *[(0.375, 0.875, 1.25, 2.25)] * (tap_count > 5)]
    transforms = (WinogradTransform(tap_count, each) for each in points)
    return [transform for transform in transforms if tap_count > 2 and transform.output_count > 1]


def list_integer_transforms(tap_count: int) -> list[WinogradTransform]:
    """9-bit inputs and 8-bit filters stay within 16 bits, even if both axes are transformed."""
    transforms = [WinogradTransform(1, ()), WinogradTransform(3, (1, 2), gain=24, infinity_scale=4)]
    return [transform for transform in transforms if transform.tap_count == tap_count]
