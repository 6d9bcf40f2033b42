"""Finds the connected groups of operations on a device, and whether each repays its transfers."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from nbuild.backends.base import HOST, Backend, Memory
from nbuild.ir.ops import Op
from nbuild.ir.tensor import Tensor


@dataclass(frozen=True)
class DevicePartition:
    """Operations in one memory that are connected by tensors."""

    ops: list[Op]
    memory: Memory
    neighbors: list[Backend]  # of its producers and consumers in other memories
    boundary_tensors: list[Tensor]

    @property
    def transfer_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.boundary_tensors)

    @property
    def is_profitable(self) -> bool:
        """A multiply-add or an element saves the CPU about what a byte costs to transfer."""
        work = sum(op.multiply_adds + sum(view.max_size for view in op.operands) for op in self.ops)
        return work > self.transfer_bytes + len(self.boundary_tensors) * self.memory.latency


def find_partitions(
    placement: Mapping[Op, Backend], external: Collection[Tensor]
) -> Iterator[DevicePartition]:
    """`external` holds the model's inputs and outputs."""
    writers: dict[Tensor, list[Op]] = defaultdict(list)
    readers: dict[Tensor, list[Op]] = defaultdict(list)
    for op in placement:
        for views, users in ((op.inputs, readers), (op.outputs, writers)):
            for view in views:
                users[view.tensor].append(op)
    visited_ops: set[Op] = set()
    for root, backend in placement.items():
        if root in visited_ops or backend.memory == HOST:
            continue
        visited_ops.add(root)
        members, neighbors, boundary = [root], {}, {}
        visited_edges: set[tuple[Tensor, bool]] = set()
        for op in members:
            edges = [
                *((x.tensor, False) for x in op.operands),
                *((x.tensor, True) for x in op.outputs),
            ]
            for tensor, is_forward in edges:
                if (tensor, is_forward) in visited_edges:
                    continue
                visited_edges.add((tensor, is_forward))
                if tensor in external:
                    boundary[tensor] = True
                for other in (readers if is_forward else writers)[tensor]:
                    if placement[other].memory != backend.memory:
                        neighbors[placement[other]] = boundary[tensor] = True
                    elif other not in visited_ops:
                        visited_ops.add(other)
                        members.append(other)
        yield DevicePartition(members, backend.memory, list(neighbors), list(boundary))
