"""The interface that a backend implements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, ClassVar

from nbuild.backends.stage import Stage
from nbuild.ir.dims import is_static
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Op
from nbuild.ir.tensor import View
from nbuild.target import Target


@dataclass(frozen=True)
class Settings:
    """The build settings that backends read."""

    target: Target
    threads: int = 1
    precision: str = "fp32"
    # For fp16: the largest finite magnitude on the samples. Keys are the names of float inputs, and
    # `Source.name` for a node's float outputs. Nodes in subgraphs have no entry.
    ranges: Mapping[str, float] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Memory:
    """An address space. Backends with equal `Memory` share tensors without a transfer."""

    name: str
    alignment: int = 64
    latency: int = 50_000  # the fixed cost of a transfer to or from it, in bytes


HOST = Memory("host")


class Layout(Enum):
    """The strides that a kernel requires of an operand. Lowering copies one that differs."""

    ANY = "any"
    DENSE_ROWS = "dense rows"
    DENSE = "dense"

    def is_satisfied_by(self, view: View) -> bool:
        if self is Layout.DENSE_ROWS:
            return view.has_dense_rows
        return self is Layout.ANY or view.is_dense


@dataclass(frozen=True)
class Constraint:
    """A condition on operations of type `kind`. The docstring of `holds` is the refusal reason."""

    kind: type[Op]
    holds: Callable[[Any, Target], bool]

    @property
    def reason(self) -> str:
        return " ".join((self.holds.__doc__ or "").split())


Handler = Callable[[Any, Settings], Sequence[Stage]]


class Backend:
    """Lowers operations to stages. It never receives control flow or an empty output.

    A backend with a handler for `Map` must support every copy.
    """

    id: ClassVar[str]
    handlers: ClassVar[Mapping[type[Op], Handler]]
    constraints: ClassVar[Sequence[Constraint]] = ()
    memory: ClassVar[Memory] = HOST
    fallback: ClassVar[str | None] = None  # the id of the backend for refused operations
    libraries: ClassVar[Sequence[str]] = ()  # to link; with any, the program is dynamic
    optional: ClassVar[bool] = False  # if so, the bundle also gets a plan without it
    supports_dynamic_shapes: ClassVar[bool] = False  # whether its kernels take run-time extents

    @property
    def runtime(self) -> Traversable:
        """The directory of the C that defines `nb_backend_ID`, and of the kernels' `kernels.h`."""
        return files("nbuild.runtime_c") / "backends" / self.id

    @property
    def templates(self) -> Traversable:
        """The directory of the templates named `ID/...`."""
        return files("nbuild.templates") / self.id

    def unavailable(self, target: Target) -> str | None:
        """Return the reason why the backend cannot run on `target`, or None."""
        return None

    def has_fp16(self, target: Target) -> bool:
        """Return whether the backend benefits from --precision fp16 on `target`."""
        return "fp16" in target.features

    def takes(self, kind: type[Op]) -> bool:
        """Return whether `kind` has a handler, or `fuse` rewrites it to a kind that has one."""
        return kind in self.handlers

    def supports(self, op: Op, target: Target) -> str | None:
        """Return None if the backend can run `op`, and else the reason why not."""
        if not self.takes(type(op)):
            return f"There is no {op.kind} kernel."
        has_dims = op.symbols or not all(is_static(view.tensor.shape) for view in op.operands)
        if has_dims and not self.supports_dynamic_shapes:
            return "Its shapes are known only at run time."
        for constraint in self.constraints:
            if isinstance(op, constraint.kind) and not constraint.holds(op, target):
                return constraint.reason
        return None

    def layouts(self, op: Op) -> Mapping[int, Layout]:
        """Return the required layouts, by index in `op.operands`. The default is `Layout.ANY`."""
        return {}

    def fuse(self, graph: GraphRewriter, settings: Settings) -> None:
        """Rewrite the operations whose `backend` is this id, such as into fused operations."""

    def stages(self, op: Op, settings: Settings) -> Sequence[Stage]:
        return self.handlers[type(op)](op, settings)
