from nbuild.ir.builder import Builder
from nbuild.ir.dtypes import F32, I32
from nbuild.ir.expr import arg, cast
from nbuild.ir.ops import Source, Window
from nbuild.ir.printer import format_expr, format_graph
from nbuild.ir.tensor import Tensor, constant
from support.small_models import random_floats


def test_graph_shows_views_attributes_and_sources():
    builder, x = Builder(), Tensor("x", (1, 3, 4, 4), F32)
    builder.sources = (Source("line\nbreak", "Conv"),)
    image, window = x.view().permute((0, 2, 3, 1)), Window((3, 3), (1, 1), (1, 1), (1, 1))
    y = builder.conv(
        image, constant(random_floats(5, 3, 3, 3)), constant(random_floats(5)), window, (4, 4)
    )
    assert format_graph(builder.build_graph([x], [y.slice(-1, 2, 3)])).splitlines() == [
        "graph(%0:f32[1,3,4,4]) {",
        "  %3:f32[1,4,4,5] = conv(%0:f32[1,4,4,3]<0,4,1,16>, @1:f32[5,3,3,3], @2:f32[5])"
        " {accumulator=float32, window=3x3 pads 1,1}  # Conv 'line\\nbreak'",
        "  return %3:f32[1,4,4,3]<0,20,5,1 +2>",
        "}",
    ]


def test_shared_subexpressions_are_printed_once():
    square = arg(0, F32) * arg(0, F32)
    assert format_expr(cast(square + square, I32)) == "t0 = mul(x0, x0); cast<i32>(add(t0, t0))"
