"""Assigns each operation to the first backend that supports it, unless transfers cost too much."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from nbuild.backends.base import HOST, Backend
from nbuild.backends.registry import get_registry
from nbuild.errors import NbuildError
from nbuild.ir.dtypes import FLOATS
from nbuild.ir.ops import Op
from nbuild.ir.tensor import Tensor
from nbuild.lowering.control_flow import Goto, LinearItem, is_backend_op
from nbuild.lowering.partitions import find_partitions
from nbuild.target import Target

Pins = Sequence[tuple[str, str]]  # a glob over node names and operators, and a backend's id


def resolve_backends(ids: Sequence[str], target: Target) -> list[Backend]:
    """The named backends in order, then those that they fall back on."""
    backends = [get_registry().get(each) for each in dict.fromkeys(ids)] or [
        get_registry().get_default()
    ]
    for backend in backends:
        if reason := backend.unavailable(target):
            raise NbuildError(
                f"backend {backend.id!r} cannot serve target {target.name!r}: {reason} "
                "Change --backends or --target."
            )
        if backend.fallback and get_registry().get(backend.fallback) not in backends:
            backends.append(get_registry().get(backend.fallback))
    return backends


def check_pins(pins: Pins, ops: Sequence[Op]) -> None:
    for glob, _ in pins:
        if not any(_matches_pattern(op, glob) for op in ops):
            raise NbuildError(f"--place {glob!r} matches no node that runs. See `nbuild inspect`.")


def place_ops(
    items: Sequence[LinearItem],
    backends: Sequence[Backend],
    pins: Pins,
    target: Target,
    external: Collection[Tensor],
) -> list[LinearItem]:
    """`external` holds the model's inputs and outputs."""
    placed = {op: _place_op(op, backends, pins, target) for op in items if is_backend_op(op)}

    def move_to_cpu(ops: Sequence[Op], reason: str, extra_backends: Sequence[Backend] = ()) -> None:
        """Moves all of `ops` or none, since a remainder would be even less profitable."""
        cpu_backends = [
            backend for backend in (*backends, *extra_backends) if backend.memory == HOST
        ]
        if any(
            _find_pinned_backend(op, pins) or all(b.supports(op, target) for b in cpu_backends)
            for op in ops
        ):
            return
        for op in ops:
            moved = _place_op(op, list(dict.fromkeys(cpu_backends)), (), target)
            earlier = (*placed[op].refusals, (placed[op].backend, reason))
            placed[op] = replace(moved, refusals=tuple(dict.fromkeys(earlier + moved.refusals)))

    placement = {op: get_registry().get(each.backend) for op, each in placed.items()}
    for partition in find_partitions(placement, external):
        if partition.neighbors and not partition.is_profitable:
            reason = f"Too little work to pay for {partition.transfer_bytes:,} bytes of transfers."
            move_to_cpu(partition.ops, reason, partition.neighbors)
    if any(isinstance(item, Goto) for item in items):
        for op, each in placed.items():
            if get_registry().get(each.backend).memory != HOST and _is_control_scalar_op(op):
                move_to_cpu([op], "The CPU steers loops and branches, and would have to wait.")
    return [placed[item] if is_backend_op(item) else item for item in items]


def _place_op(op: Op, backends: Sequence[Backend], pins: Pins, target: Target) -> Op:
    pinned = _find_pinned_backend(op, pins)
    refusals: list[tuple[str, str]] = []
    for backend in [pinned] if pinned else backends:
        reason = backend.supports(op, target)
        if reason is None:
            return replace(op, backend=backend.id, refusals=tuple(refusals))
        refusals.append((backend.id, reason))
    subject = f"node {op.sources[0].name!r} ({op.sources[0].operator})" if op.sources else op.kind
    reasons = " ".join(f"{backend}: {reason}" for backend, reason in refusals)
    remedy = "Change --place." if pinned else "Add ref to --backends."
    raise NbuildError(f"no backend runs {subject}. {reasons} {remedy}")


def _is_control_scalar_op(op: Op) -> bool:
    return all(view.tensor.size == 1 and view.dtype not in FLOATS for view in op.operands)


def _find_pinned_backend(op: Op, pins: Pins) -> Backend | None:
    """The last matching pin applies."""
    return next(
        (get_registry().get(each) for glob, each in pins[::-1] if _matches_pattern(op, glob)), None
    )


def _matches_pattern(op: Op, glob: str) -> bool:
    """A name matches itself, even if it contains glob characters."""
    words = (word for source in op.sources for word in (source.name, source.operator))
    return any(word == glob or fnmatchcase(word, glob) for word in words)
