"""The memory planner, and its independent overlap checker."""

from itertools import combinations, pairwise
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbuild import lowering
from nbuild.arithmetic import align_up
from nbuild.backends.base import Settings
from nbuild.lowering import addresses
from nbuild.lowering.memory_planner import LiveRange, plan_offsets
from nbuild.lowering.overlap_checker import OverlapError, check_allocations
from nbuild.lowering.program import Allocation
from nbuild.target import load_target
from support.batch import Batch
from support.harness import lower_graph

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
live_ranges = st.builds(
    lambda nbytes, first, length: LiveRange(nbytes, first, first + length),
    *(st.integers(0, most) for most in (300, 12, 5)),
)


def make_allocations(ranges, offsets):
    pairs = zip(ranges, offsets, strict=True)
    return [
        Allocation("t", "host", offset, r.nbytes, r.first_step, r.last_step) for r, offset in pairs
    ]


def has_overlap(allocations):
    def list_cells(b):
        return set(range(b.offset, b.offset + b.nbytes)), set(range(b.first_step, b.last_step + 1))

    return any(
        a[0] & b[0] and a[1] & b[1] for a, b in combinations(map(list_cells, allocations), 2)
    )


@seeded
@given(st.lists(live_ranges, max_size=14), st.sampled_from([1, 64]))
def test_plan_is_aligned_and_has_no_overlap(ranges, alignment):
    offsets = plan_offsets(ranges, alignment)
    assert all(offset >= 0 and offset % alignment == 0 for offset in offsets)
    assert not has_overlap(make_allocations(ranges, offsets))


@pytest.mark.parametrize("sizes", [[640] * 9, [64, 6400, 640, 3200, 128, 1920], [900, 500, 70, 9]])
def test_chain_needs_only_its_largest_pair(sizes):
    offsets = plan_offsets([LiveRange(size, step, step + 1) for step, size in enumerate(sizes)], 64)
    sizes = [align_up(size, 64) for size in sizes]
    arena_bytes = max(map(sum, zip(offsets, sizes, strict=True)))
    assert arena_bytes == max(map(sum, pairwise(sizes)))


@seeded
@given(st.lists(st.tuples(live_ranges, st.integers(0, 700)), min_size=1, max_size=5))
def test_checker_reports_exactly_the_overlaps(placed):
    allocations = make_allocations(*zip(*placed, strict=True))
    if has_overlap(allocations):
        with pytest.raises(OverlapError, match="overlaps"):
            check_allocations(allocations, {"host": 1000})
    else:
        check_allocations(allocations, {"host": 1000})


def test_checker_boundary_cases():
    first, sizes = Allocation("a", "host", 0, 64, 0, 3), {"host": 128, "gpu": 64}
    for valid in [("host", 64, 64, 0, 3), ("host", 0, 64, 4, 5), ("gpu", 0, 64, 0, 3)]:
        check_allocations([first, Allocation("b", *valid)], sizes)
    for invalid in [("host", 63, 1, 3, 5), ("host", 65, 64, 4, 5), ("host", -1, 1, 4, 5)]:
        with pytest.raises(OverlapError):
            check_allocations([first, Allocation("b", *invalid)], sizes)


def test_invalid_plan_fails_the_build():
    batch = Batch()
    y = batch.input((4, 4))
    for _ in range(3):
        y = batch.matmul(y, y)
    batch.expect("y", y)
    assert lower_graph(batch.whole(), "aarch64", ["ref"]).arena_bytes == 128
    faulty_planner = mock.patch.object(
        addresses, "plan_offsets", lambda ranges, _: [0] * len(ranges)
    )
    with faulty_planner, pytest.raises(OverlapError):
        lower_graph(batch.whole(), "aarch64", ["ref"])


def test_state_is_planned_with_the_other_buffers():
    batch = Batch()
    state = batch.input((4, 4))
    batch.expect("next", batch.matmul(batch.matmul(state, state), state))
    program = lowering.lower(
        batch.whole(), Settings(load_target("aarch64")), ["ref"], state={"0: next": "x0"}
    )
    assert (program.inputs, program.outputs, program.arena_bytes) == ((), (), 192)
    assert [each.offset for each in program.plans[0].allocations] == [0, 64, 128]
