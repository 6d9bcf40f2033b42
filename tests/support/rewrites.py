"""Runs the passes on a small model, and checks that its answers stay."""

import numpy as np
from nbuild import passes
from nbuild.backends.base import Settings
from nbuild.frontend.onnx.importer import convert_model
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.ops import Fused, Map
from nbuild.target import load_target

from support.batch import describe_mismatch
from support.interpreter import interpret
from support.small_models import make_graph_case

_TARGET = load_target("rpi5")


def optimize_and_check(body, feed, outputs="y", tolerance=2e-5, **constants):
    """The graph after the passes. Each output is compared with that of the graph before them."""
    job = make_graph_case("", body, feed, outputs, **constants)
    before = convert_model(job.model)
    wanted = interpret(before, job.feed)
    after = passes.optimize(before, Settings(_TARGET))
    for got, want in zip(interpret(after, job.feed), wanted, strict=True):
        assert not (fault := describe_mismatch(np.asarray(got), np.asarray(want), tolerance)), fault
    return after


def list_op_kinds(graph):
    return [op.kind for op in graph.walk_ops()]


def collect_operators(graph):
    """Of all its expressions."""
    formulas = (BoundExpr.from_op(op) for op in graph.walk_ops() if isinstance(op, Map | Fused))
    return {node.op for formula in formulas for node in formula.expr.list_nodes()} - {
        "arg",
        "const",
    }
