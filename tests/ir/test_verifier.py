from dataclasses import replace

import pytest
from nbuild import passes
from nbuild.backends.base import Settings
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dtypes import BOOL, F32, I32
from nbuild.ir.expr import arg
from nbuild.ir.graph import Graph
from nbuild.ir.tensor import Tensor, constant
from nbuild.ir.verifier import InvalidGraphError, verify_graph
from nbuild.target import load_target
from support.small_models import random_floats

X, Y, Z = (Tensor(name, (2, 3), F32).view() for name in "xyz")


def make_graph(*operations):
    return Graph((X.tensor,), operations, (Y,))


def make_conv_graph():
    builder, x = Builder(), Tensor("x", (1, 4, 4, 3), F32)
    y = builder.conv(
        x.view(), constant(random_floats(5, 1, 1, 3)), None, ops.Window.make_pointwise(), (4, 4)
    )
    return builder.build_graph([x], [y])


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (make_graph(), "output y.* is undefined"),
        (
            make_graph(ops.make_copy_op(Z, Y), ops.make_copy_op(X, Z)),
            "z.* is read before it is written",
        ),
        (
            make_graph(ops.make_copy_op(X, Z), ops.make_copy_op(Z, Y), ops.make_copy_op(X, Z)),
            "not mutable, after a read",
        ),
        (
            make_graph(ops.make_copy_op(X, Y), ops.make_copy_op(Y, X)),
            "writes the constant or input x",
        ),
        (make_graph(ops.make_copy_op(replace(X, offset=1), Y)), "operand 0 exceeds the bounds"),
        (make_graph(ops.make_copy_op(X.permute((1, 0)), Y)), r"shape \(3, 2\); expected \(2, 3\)"),
        (make_graph(replace(ops.make_copy_op(X, Y), expr=arg(1, F32))), "argument 1 is outside"),
        (make_graph(replace(ops.make_copy_op(X, Y), expr=arg(0, I32))), "argument 0 is int32"),
    ],
)
def test_invalid_graph_is_rejected(graph, message):
    with pytest.raises(InvalidGraphError, match=message):
        verify_graph(graph)


def test_mutable_tensor_may_be_rewritten_after_a_read():
    buffer = Tensor("buffer", (2, 3), F32, is_mutable=True).view()
    verify_graph(
        make_graph(
            ops.make_copy_op(X, buffer), ops.make_copy_op(buffer, Y), ops.make_copy_op(Y, buffer)
        )
    )


def test_convolution_with_mismatched_weights_is_rejected():
    graph = make_conv_graph()
    verify_graph(graph)
    with pytest.raises(InvalidGraphError, match="the weights' shape"):
        verify_graph(replace(graph, ops=(replace(graph.ops[0], groups=3),)))


def test_branch_must_declare_the_tensors_that_it_captures():
    branch = Graph((), (), (X,))
    op = ops.If(inputs=(constant(True, BOOL),), outputs=(Y,), graphs=(branch, branch))
    with pytest.raises(InvalidGraphError, match=r"output x.* is undefined"):
        verify_graph(make_graph(op))


def test_faulty_pass_is_named(monkeypatch):
    def drop_all(graph):
        for op in graph:
            graph.replace(op)

    drop_all.__module__ = "nbuild.passes.canonicalize.simplify"
    monkeypatch.setattr(passes.canonicalize.simplify, "run", drop_all)
    with pytest.raises(InvalidGraphError, match=r"invalid IR after canonicalize\.simplify"):
        passes.optimize(make_conv_graph(), Settings(load_target("rpi5")))
