"""The part of the builder that defines run-time extents and checks relations between them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Literal

from nbuild.ir import ops
from nbuild.ir.dims import Dim, Extent, Symbol, get_bounds, is_static, make_dim
from nbuild.ir.tensor import View


class ExtentChecks:
    def __init__(self) -> None:
        self.ops: list[ops.Op] = []
        self.sources: tuple[ops.Source, ...] = ()  # the model nodes of the operations added next
        self._assertions: set[tuple[Extent, str, Extent]] = set()

    def require_equal(self, a: Extent, b: Extent, message: str) -> Extent:
        """Check at build time, or else at run time. `message` has a `{}` for each value.

        Returns the simpler of the two.
        """
        self._require(a, "==", b, message)
        return min(a, b, key=lambda extent: (isinstance(extent, Dim), len(repr(extent))))

    def require_at_most(self, a: Extent, b: Extent, message: str) -> None:
        self._require(a, "<=", b, message)

    def align_extents(
        self, views: Sequence[View], skipped_axes: Collection[int] = (), broadcasts: bool = True
    ) -> list[View]:
        """Give views that broadcast together the same expression for each run-time extent.

        The run fails if a run-time extent is 1 and its counterpart is not: see `Broadcaster`.
        `skipped_axes` count from the end, and are negative. Without `broadcasts`, a static 1 is
        an extent like any other.
        """
        views = list(views)
        for axis in range(-max((view.rank for view in views), default=0), 0):
            indices = [i for i, x in enumerate(views) if x.rank >= -axis]
            indices = [i for i in indices if not broadcasts or views[i].shape[axis] != 1]
            extents = list(dict.fromkeys(views[index].shape[axis] for index in indices))
            if axis in skipped_axes or len(extents) < 2 or is_static(extents):
                continue
            message = (
                f"its inputs have the extents {{}} and {{}} on axis {axis}, which must be equal"
            )
            common = reduce(partial(self.require_equal, message=message), extents)
            for index in indices:
                views[index] = views[index].with_extent(axis, common)
        return views

    def define_extent(self, value: View, name: str, low: int, high: int) -> Extent:
        """The run-time extent that an int64 scalar holds. `name` must be unique in the model."""
        self._append_op(
            ops.DefineSymbol(
                inputs=(View(value.tensor, (), (), value.offset),),
                outputs=(),
                symbol=Symbol(name, low, high),
            )
        )
        return make_dim(name, low, high)

    def _require(self, a: Extent, relation: Literal["==", "<="], b: Extent, message: str) -> None:
        low, high = get_bounds(b - a)
        if high < 0 or (relation == "==" and low > 0):
            raise ValueError(message.format(repr(a), repr(b)))
        holds = low == high == 0 if relation == "==" else low >= 0
        if not holds and (a, relation, b) not in self._assertions:
            self._assertions.add((a, relation, b))
            self._append_op(
                ops.AssertExtents(
                    inputs=(), outputs=(), extents=(a, b), relation=relation, message=message
                )
            )

    def _append_op(self, op: ops.Op) -> None:
        self.ops.append(replace(op, sources=self.sources))
