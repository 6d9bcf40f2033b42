"""A backend for a simulated matrix accelerator that has its own memory."""

from collections.abc import Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import ClassVar

from nbuild.backends.base import Backend, Constraint, Handler, Layout, Memory, Settings
from nbuild.backends.stage import Code, Stage
from nbuild.ir import ops
from nbuild.ir.dtypes import F32
from nbuild.ir.expr import arg, call
from nbuild.ir.tensor import constant
from nbuild.target import Target

RELU = call("max", arg(0, F32), 0)


def is_matrix_product(op: ops.Conv, target: Target) -> bool:
    """It takes only 1x1 convolutions and dense layers, with constant weights."""
    return op.is_pointwise and op.groups == 1 and all(x.is_constant for x in op.inputs[1:3])


def is_float32(op: ops.Conv, target: Target) -> bool:
    """It takes only float32."""
    return all(view.dtype == F32 for view in op.operands)


def has_supported_epilogue(op: ops.Conv, target: Target) -> bool:
    """Its only epilogue is a ReLU."""
    return not op.has_epilogue or op.epilogue == RELU


def lower_conv(op: ops.Conv, settings: Settings) -> list[Stage]:
    x, weights, bias = op.inputs
    column_count, depth = weights.shape[0], weights.shape[-1]
    sizes = {
        "row_count": op.output.size // column_count,
        "column_count": column_count,
        "depth": depth,
    }
    packed = constant(weights.array.reshape(column_count, depth).T)
    stage = Stage(
        code=Code("toy_multiply", "toy/command.c.j2", {"relu": op.has_epilogue, **sizes}),
        inputs=(x, packed, constant(bias.array)),
        outputs=op.outputs,
        multiply_adds=op.multiply_adds,
        sources=op.sources,
    )
    return [stage]


class ToyBackend(Backend):
    id = "toy"
    memory = Memory("toy memory", latency=200)
    optional = True
    fallback = "ref"
    handlers: ClassVar[Mapping[type[ops.Op], Handler]] = {ops.Conv: lower_conv}
    constraints = tuple(
        Constraint(ops.Conv, predicate)
        for predicate in (is_matrix_product, is_float32, has_supported_epilogue)
    )

    @property
    def runtime(self) -> Traversable:
        return files(__name__) / "runtime"

    @property
    def templates(self) -> Traversable:
        return files(__name__) / "templates"

    def layouts(self, op: ops.Op) -> Mapping[int, Layout]:
        return {0: Layout.DENSE, len(op.inputs): Layout.DENSE}


BACKEND = ToyBackend()
