"""Random nests of loops and branches, whose carried tensors are swapped and overwritten."""

import itertools
import os

import numpy as np
import pytest
from nbuild.ir.builder import Builder
from nbuild.ir.control_flow import build_branch, build_loop
from nbuild.ir.dtypes import BOOL, F32, I64
from nbuild.ir.expr import call
from nbuild.ir.tensor import Tensor, constant
from support.batch import Batch
from support.harness import Library, lower_graph

SHAPE = (4, 4)
LOOP_NUMBERS = itertools.count()


def add_random_ops(batch, build, values, depth):
    """Adds a few operations on `values`, which it extends."""
    for _ in range(batch.between(1, 4)):
        a, b = batch.pick(*values), batch.pick(*values[-3:])
        match batch.between(0, 6 if depth else 4):
            case 0:
                values.append(batch.pick(a.move_axis(0, 1), a.flip(0)))
            case 1:
                values.append(build.map(lambda u, v: call("tanh", u - v * 0.5), a, b))
            case 2:
                values.append(build.map(lambda v: v * 0.25, build.matmul(a, b)))
            case 3:
                values.append(build.concat([a.slice(1, 1, 3), b.slice(1, 0, 1)], 1))
            case 4:
                values.append(build.scatter(a, 0, constant([[3, 0, 1, 1]], I64), b.slice(0, 0, 1)))
            case 5:
                values += add_branch(batch, build, values, depth - 1)
            case 6:
                values += add_loop(batch, build, values, depth - 1)


def add_branch(batch, build, values, depth):
    graphs = []
    for _ in range(2):
        inner, visible = Builder(), list(values)
        add_random_ops(batch, inner, visible, depth)
        graphs.append(inner.build_graph([], [visible[-1], batch.pick(*visible)]))
    return build_branch(build, batch.given(np.array(batch.pick(True, False))), *graphs)


def add_loop(batch, build, values, depth):
    inner, iteration = Builder(), Tensor("iteration", (), I64)
    state = [Tensor("state", SHAPE, F32) for _ in range(batch.between(1, 3))]
    visible = values[-2:] + [tensor.view() for tensor in state]
    add_random_ops(batch, inner, visible, depth)
    early = inner.map(lambda number: number < 1, iteration.view())
    results = [
        batch.pick(constant(True), early),
        *(batch.pick(*visible[-4:]) for _ in state),
        visible[-1],
    ]
    count = np.array(batch.pick(0, 2, 3, 3), I64)
    iteration_count, condition = batch.pick(constant, batch.given)(count), constant(True, BOOL)
    first = [batch.pick(*values) for _ in state]
    body, name = inner.build_graph([iteration, *state], results), f"rows{next(LOOP_NUMBERS)}"
    *last, stack = build_loop(build, iteration_count, condition, first, body, 3, True, name)
    return [build.reduce(stack, "add", [0]).index(0, 0), *last]


@pytest.mark.parametrize(("backend", "target"), [("ref", "host"), ("neon", "aarch64")])
def test_nested_control_flow(backend, target, tmp_path):
    batch = Batch([int(os.environ.get("LAYER_SEED", 0)), *target.encode()])
    for _ in range(25):
        values = [batch.input(SHAPE), batch.input(SHAPE)]
        add_random_ops(batch, batch, values, 0)
        values += batch.pick(add_loop, add_loop, add_branch)(batch, batch, values, 2)
        batch.expect("nest", batch.concat(values[2:], 0), tolerance=1e-4)
    program = lower_graph(batch.whole(), target, [backend])
    batch.check(Library(program, tmp_path).run(batch.feed))
