"""The primitives. Each reads views and writes views; images are channels-last."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from itertools import chain
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from nbuild.ir.dims import Extent, Symbol, collect_symbols, get_upper_bound, maximum, require_static
from nbuild.ir.dtypes import DType
from nbuild.ir.expr import Expr, arg
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import Tensor, View

if TYPE_CHECKING:
    from nbuild.ir.graph import Graph


@dataclass(frozen=True)
class Source:
    """A node of the user's model that an operation comes from."""

    name: str
    operator: str
    # The range of the node's output also bounds the values that it computes internally.
    has_bounded_intermediates: bool = False


class FastMath(Flag):
    """The inexact rewrites that a backend may apply to an operation. It may always reorder sums."""

    NONE = 0
    APPROXIMATE = auto()  # a power by exp and log
    REASSOCIATE = auto()  # fused multiply-adds, reciprocals and merged constants
    TRANSFORM = auto()  # Winograd, whose rounding error crosses from window to window
    GUARDED_TRANSFORM = auto()  # the same, in a stage that sets `needs_outlier_guard`


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    sources: tuple[Source, ...] = ()
    fast_math: FastMath = FastMath.NONE
    backend: str = ""  # set by placement, with the id and reason of each backend that refused
    refusals: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()  # for users, such as why it stays in fp32
    # Set by lowering: a finite value that overflows its fp16 output gives NB_ERROR_OVERFLOW.
    checks_overflow: bool = False

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def operands(self) -> tuple[View, ...]:
        return self.inputs + self.outputs

    @property
    def output(self) -> View:
        (only,) = self.outputs
        return only

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The run-time extents that it depends on."""
        return frozenset().union(*(view.symbols for view in self.operands))

    @property
    def term_count(self) -> Extent:
        """The multiply-adds for each element of its output."""
        return 0

    @property
    def multiply_adds(self) -> int:
        """At the upper bounds of its shapes."""
        return sum(view.max_size for view in self.outputs) * get_upper_bound(self.term_count)

    @property
    def run_time_multiply_adds(self) -> Extent:
        return sum(view.size * self.term_count for view in self.outputs)

    @property
    def defined_symbols(self) -> tuple[Symbol, ...]:
        return ()

    @property
    def has_side_effects(self) -> bool:
        """Whether it defines or checks a run-time extent, and so runs even without a reader."""
        return bool(self.defined_symbols)

    def reads_once(self, tensor: Tensor) -> bool:
        return [view.tensor for view in self.inputs].count(tensor) == 1

    def with_operands(self, views: Sequence[View]) -> Self:
        count = len(self.inputs)
        return replace(self, inputs=tuple(views[:count]), outputs=tuple(views[count:]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Op):
    """`output[p] = expr(inputs[0][p], inputs[1][p], ...)`. Every copy and fill is one."""

    expr: Expr

    @property
    def is_copy(self) -> bool:
        return self.expr.op == "arg" and [x.dtype for x in self.inputs] == [self.output.dtype]


@dataclass(frozen=True, eq=False, kw_only=True)
class Fused(Op):
    """An operation with an epilogue: `output[p] = epilogue(result[p], *operands[p])`.

    Its first `ARITY` inputs are converted to `accumulator` as they are loaded, and the result has
    that type. The epilogue's operands follow them in `inputs`, and have the output's shape.
    """

    ARITY: ClassVar[int] = 1
    accumulator: DType
    epilogue: Expr

    @property
    def epilogue_operands(self) -> tuple[View, ...]:
        return self.inputs[self.ARITY :]

    @property
    def has_epilogue(self) -> bool:
        return self.epilogue.op != "arg" or self.epilogue.value != 0


@dataclass(frozen=True)
class Window:
    """Along each axis, tap `t` of output `o` is input `o * stride + t * dilation - pad`.

    Taps outside the input are skipped. The output's shape implies the trailing padding.
    """

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]

    @classmethod
    def make_pointwise(cls, rank: int = 2) -> Self:
        return cls((1,) * rank, (1,) * rank, (1,) * rank, (0,) * rank)

    @property
    def tap_count(self) -> int:
        return math.prod(self.size)

    def get_extent(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilations[axis] + 1

    def get_padding(
        self, axis: int, input_length: Extent, output_length: Extent
    ) -> tuple[int, Extent]:
        """Return the (leading, trailing) padding along `axis`."""
        last = self.get_input_index(axis, output_length - 1, self.size[axis] - 1)
        return max(self.pads[axis], 0), maximum(last + 1 - input_length, 0)

    def get_input_index(self, axis: int, output: Extent, tap: int) -> Extent:
        return output * self.strides[axis] + tap * self.dilations[axis] - self.pads[axis]


@dataclass(frozen=True, eq=False, kw_only=True)
class Windowed(Fused):
    """Slides a window over x `[N, *space, C]`, less `input_zero_point`."""

    window: Window
    input_zero_point: int = 0

    @property
    def has_padding(self) -> bool:
        """Whether any tap is outside the input."""
        lengths = zip(self.inputs[0].shape[1:-1], self.output.shape[1:-1], strict=True)
        return any(any(self.window.get_padding(axis, *pair)) for axis, pair in enumerate(lengths))


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Windowed):
    """Convolution in two or more dimensions; also any product with a constant matrix.

    Inputs: x `[N, *space, C]`, weights `[M, *window, C / groups]`, bias `[M]`.
    `result = bias + sum((x - input_zero_point) * weights)`, of shape `[N, *space, M]`.
    """

    ARITY = 3
    groups: int = 1

    @property
    def term_count(self) -> Extent:
        return self.inputs[1].index(0, 0).size if self.output.size else 0

    @property
    def input_channels(self) -> int:
        return require_static(self.inputs[0].shape[-1])

    @property
    def output_channels(self) -> int:
        return require_static(self.output.shape[-1])

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.inputs[0].shape[-1] == self.output.shape[-1]

    @property
    def is_pointwise(self) -> bool:
        same_space = self.inputs[0].shape[:-1] == self.output.shape[:-1]
        return same_space and self.window == Window.make_pointwise(len(self.window.size))


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Fused):
    """`[*batch, M, K]` times `[*batch, K, N]`."""

    ARITY = 2

    @property
    def term_count(self) -> Extent:
        return self.inputs[0].shape[-1]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Windowed):
    """The sum or the maximum of `x - input_zero_point` in each window of x `[N, *space, C]`."""

    combine: Literal["add", "max"]


Combine = Literal["add", "mul", "min", "max"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Fused):
    """Combine the trailing axes that the output lacks. An empty reduction gives the identity."""

    combine: Combine

    @property
    def row_length(self) -> Extent:
        """The number of inputs that each output combines."""
        return math.prod(self.inputs[0].shape[self.output.rank :])


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Fused):
    """Softmax along the last axis, or its logarithm."""

    log: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalize(Fused):
    """`d / sqrt(mean(d * d) + epsilon)` along the last axis.

    `d` is the input, less its mean if `subtracts_mean`.
    """

    epsilon: float
    subtracts_mean: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Resample(Fused):
    """Along `axis`, `result[o] = sum(weights[o, t] * x[indices[o, t]] for t)`: every resize.

    Inputs: x, then dense int32 indices and weights, both `[outputs, taps]`. Indices are in range.
    """

    ARITY = 3
    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Op):
    """`output[p] = inputs[0][p, inputs[1][p]]`.

    A negative index counts from the end. One out of range fails the run.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class Scatter(Op):
    """For each `p` in order, `output[p, inputs[1][p]]` takes or combines with `inputs[0][p]`.

    It is the only operation that overwrites an earlier result. Indices are as for `Gather`.
    """

    combine: Combine | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Cumulate(Op):
    """The inclusive running sum or product along the last axis."""

    combine: Literal["add", "mul"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sort(Op):
    """The int64 indices of the first elements of a stable sort along the last axis.

    The output's last axis gives their number. NaN sorts above every number.
    """

    descending: bool


class Compact(Op):
    """Stream compaction: the indices of the true elements of a bool vector, in order.

    Outputs: an int64 vector as long as the input, and the int64 count of its defined elements.
    """


class Suppress(Op):
    """Greedy non-maximum suppression of each row of boxes.

    Inputs: float32 boxes `[*rows, N, 4]` as two opposite corners, float32 scores `[*rows, N]`, a
    bool mask of the candidates `[*rows, N]`, and a float32 scalar threshold.

    Candidates are visited as `Sort` orders their scores, descending. One is selected unless its
    intersection over union with a selected box is positive and above the threshold. The int32
    output `[*rows, limit]` holds the indices of the selected boxes, and then -1.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class Random(Op):
    """A float32 vector that is uniform in [0, 1), from a uint64 scalar key: see `ir.random`."""

    stream: int


class RuntimeOp(Op):
    """An operation that the runtime executes itself. No backend receives it."""

    @property
    def kind(self) -> str:
        return re.sub("(?<=.)(?=[A-Z])", "_", type(self).__name__).lower()


@dataclass(frozen=True, eq=False, kw_only=True)
class DefineSymbol(RuntimeOp):
    """Sets `symbol` to the int64 scalar `inputs[0]`. The run fails if that is out of its bounds.

    It precedes every operation that depends on `symbol`.
    """

    symbol: Symbol

    @property
    def defined_symbols(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


@dataclass(frozen=True, eq=False, kw_only=True)
class ShapeOp(RuntimeOp):
    """An operation on run-time extents, with no tensor inputs."""

    extents: tuple[Extent, ...]

    @property
    def symbols(self) -> frozenset[Symbol]:
        return collect_symbols(self.extents)


class EvaluateExtents(ShapeOp):
    """Writes `extents` to an int64 vector, where a shape is used as data."""


@dataclass(frozen=True, eq=False, kw_only=True)
class AssertExtents(ShapeOp):
    """Fails the run unless `extents[0] relation extents[1]` holds.

    The error is `message`, with the two values in place of its two `{}`.
    """

    relation: Literal["==", "<="]
    message: str

    @property
    def has_side_effects(self) -> bool:
        return True

    @property
    def message_parts(self) -> list[str]:
        """The text before, between and after the two values."""
        return self.message.replace("\0", "").format("\0", "\0").split("\0")


class DrawRandomKey(RuntimeOp):
    """Writes a uint64 scalar that depends on the session's seed, and differs on each execution."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Control(Op):
    """Runs nested graphs. They read outer tensors directly, and `inputs` ends with those.

    Each of `new_symbols` is an extent of an output, and takes that extent from the values that the
    graphs give. The run fails if one is out of its bounds.
    """

    graphs: tuple[Graph, ...]
    new_symbols: tuple[Symbol, ...] = ()

    @property
    def defined_symbols(self) -> tuple[Symbol, ...]:
        return self.new_symbols

    @property
    def symbols(self) -> frozenset[Symbol]:
        return super().symbols.union(*(graph.find_free_symbols() for graph in self.graphs))

    @property
    def has_side_effects(self) -> bool:
        nested_ops = (op for graph in self.graphs for op in graph.ops)
        return bool(self.new_symbols) or any(op.has_side_effects for op in nested_ops)

    def match_extents(
        self, variables: Sequence[Shape], values: Sequence[Shape]
    ) -> dict[Symbol, Extent]:
        """For each new symbol in the shapes of `variables`, its extent in those of `values`."""
        symbols = {symbol.as_extent(): symbol for symbol in self.new_symbols}
        pairs = zip(chain(*variables), chain(*values), strict=True)
        return {symbols[variable]: value for variable, value in pairs if variable in symbols}


@dataclass(frozen=True, eq=False, kw_only=True)
class If(Control):
    """The outputs of `graphs[0]` if the bool `inputs[0]` holds, else those of `graphs[1]`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Control):
    """Inputs: an int64 iteration count, a bool condition, and the initial loop-carried values.

    The body takes the int64 iteration index and the carried values. It returns the next condition,
    the next carried values, and the scan values. Outputs: the final carried values, then the
    stacked scan values, with one row for each iteration. A new symbol in the shape of a carried
    value is defined again for each iteration. All rows of a stack must have one shape.
    """


def make_copy_op(source: View, destination: View, sources: tuple[Source, ...] = ()) -> Map:
    return Map(inputs=(source,), outputs=(destination,), expr=arg(0, source.dtype), sources=sources)


def make_cast_op(op: Op, x: View, dtype: DType, expr: Expr) -> Map:
    """`expr` of one of `op`'s operands, into a new tensor with the same memory order."""
    outputs = (x.allocate_like(dtype),)
    return Map(inputs=(x,), outputs=outputs, expr=expr, sources=op.sources, backend=op.backend)


def merge_sources(*ops: Op) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(source for op in ops for source in op.sources))
