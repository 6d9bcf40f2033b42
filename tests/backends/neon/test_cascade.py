import pytest
from layers.helpers import add_integer_op, describe_views
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.control_flow import build_loop
from nbuild.ir.dtypes import F32, I8, I64
from nbuild.ir.expr import call, cast, const, quantize
from nbuild.ir.tensor import Tensor, constant
from support.harness import lower_graph
from support.neon import (
    TARGETS,
    add_conv,
    build_and_check,
    force_cascades,
    force_direct,
    force_most_kernels,
    force_winograd,
    make_batch,
    make_random_window,
    requantize,
    use_threads,
    write_tiny_cache_target,
)

SAME_3X3 = ops.Window((3, 3), (1, 1), (1, 1), (1, 1))


def list_checked_cascades(batch, target, directory, algorithm):
    threads = use_threads(batch.pick(2, 3, 5, 7))
    stages = build_and_check(
        batch,
        write_tiny_cache_target(target, directory),
        directory,
        algorithm,
        force_cascades(),
        threads,
    )
    return [name for name in stages if name.startswith("cascade")]


def add_layer(batch, x, kind, pick_steps):
    channels, size = x.shape[-1], (batch.between(1, 3), batch.between(1, 3))
    if kind == "pool":
        strides = pick_steps()
        window = ops.Window((3, 2), strides, (1, 1), (1, 0))
        space = [-(-n // stride) for n, stride in zip(x.shape[1:3], strides, strict=True)]
        return batch.pool(x, "max" if x.dtype == I8 else batch.pick("add", "max"), window, space)
    groups, filters = (channels, channels) if kind == "depthwise" else (1, batch.between(8, 12))
    window, space = make_random_window(batch, x, size, pick_steps(), pick_steps())
    y = add_conv(batch, x, filters, window, space, groups)
    return requantize(batch, y, window.tap_count * channels // groups) if x.dtype == I8 else y


@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_random_windows(target, dtype, tmp_path):
    batch = make_batch(target + str(dtype))
    for _ in range(3):
        y = x = batch.any_input((batch.pick(1, 2, 3), batch.between(17, 30), 15, 9), dtype)
        if batch.pick(True, False):
            y = batch.map(lambda a, b: call("max", a, b), x, batch.any_input(x.shape, dtype))
        kinds = batch.shuffled(["conv", "depthwise", "pool"], 3)
        for kind in kinds:
            y = add_layer(batch, y, kind, lambda: (batch.pick(1, 1, 2, 3), batch.pick(1, 1, 2)))
        batch.expect(f"{describe_views(x)} {kinds}", y)
    assert len(list_checked_cascades(batch, target, tmp_path, force_direct())) >= 2


@pytest.mark.parametrize(("target", "dtype"), [("aarch64", I8), ("rpi5", F32)], ids=str)
def test_winograd_writes_to_rolling_buffer(target, dtype, tmp_path):
    batch = make_batch(target)
    for _ in range(2):
        y = x = batch.input((batch.pick(1, 2), batch.between(9, 23), 9, 8), dtype)
        for _ in range(2):
            y = add_conv(batch, y, 9, *make_random_window(batch, y, (3, batch.pick(1, 3))))
            y = requantize(batch, y, 72) if dtype == I8 else y
        batch.expect(
            describe_views(x), add_layer(batch, y, "depthwise", lambda: (batch.pick(1, 2), 1))
        )
    names = list_checked_cascades(batch, target, tmp_path, force_winograd(batch))
    assert [name.count("winograd_output") for name in names] == [2, 2]


def test_window_with_negative_padding(tmp_path):
    """Im2col slices its input, so the rolling buffer must be read at the same offset."""
    batch = make_batch("rpi5")
    for dtype, channels, taps in [(F32, 5, 9), (I8, 3, 2)]:
        y = add_conv(batch, batch.input((1, 9, 20, 8), dtype), channels, SAME_3X3, (9, 20))
        y = requantize(batch, y, 72) if dtype == I8 else y
        window = ops.Window((2, taps), (1, 1), (1, 1), (0, -2))
        batch.expect(str(window), add_conv(batch, y, 4, window, (8, 19 - taps)))
    assert len(list_checked_cascades(batch, "rpi5", tmp_path, force_direct())) == 2


def test_gate_and_residual_are_read_by_row(tmp_path):
    batch = make_batch("rpi5")
    x = batch.input((2, 11, 7, 6))
    y = batch.map(lambda v, g: v * g, x, batch.input((2, 1, 1, 6)))
    y = add_conv(batch, y, 6, SAME_3X3, (11, 7), groups=6)
    y = batch.map(lambda v, r: v + r, y, batch.input((11, 1, 6), layout="flipped"))
    y = add_conv(batch, y, 6, SAME_3X3, (11, 7))
    batch.expect("block", batch.map(lambda v, r: v + r, y, x))
    assert list_checked_cascades(batch, "rpi5", tmp_path, force_direct()) == [
        "cascade_map_depthwise3x3_conv3x3"
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_attention(target, tmp_path):
    batch = make_batch(target)
    for heads, queries, keys in [((), 80, 19), ((3,), 67, 9), ((1, 2), 130, 22)]:
        q, k = batch.any_input((*heads, queries, 6)), batch.any_input((*heads, 6, keys))
        scores = batch.map(
            lambda s, mask: s + mask, batch.matmul(q, k), batch.input((queries, keys))
        )
        y = batch.matmul(batch.softmax(scores, -1), batch.any_input((*heads, keys, 7)))
        batch.expect(describe_views(q, k), y)
    q, k, v = (batch.input((2, *shape), I8) for shape in [(72, 6), (6, 21), (21, 5)])
    scores = add_integer_op(batch, ops.MatMul, (q, k), (2, 72, 21))
    probabilities = batch.softmax(batch.map(lambda s: cast(s, F32) * 1e-4, scores), -1)
    quantized = batch.map(
        lambda s: quantize(s, const(1 / 255, F32), const(-128, I8)), probabilities
    )
    batch.expect(
        "quantized", add_integer_op(batch, ops.MatMul, (quantized, v), (2, 72, 5)), tolerance=128
    )
    assert (
        list_checked_cascades(batch, target, tmp_path, force_direct())
        == ["cascade_matmul_softmax_matmul"] * 4
    )


def test_loop_does_not_overwrite_live_cascade_input(tmp_path):
    batch = make_batch("rpi5")
    for writes_state in (True, False):
        body, state = Builder(), Tensor("state", (1, 12, 6, 5), F32)
        body.pick, body.random, body.weights = batch.pick, batch.random, batch.weights
        y = state.view()
        for _ in range(2):
            y = add_conv(body, y, 5, SAME_3X3, (12, 6))
        y = y if writes_state else body.normalize(y, -1, 0.1)
        graph = body.build_graph([Tensor("iteration", (), I64), state], [constant(True), y])
        first = [batch.input(state.shape)]
        (last,) = build_loop(batch, constant(3, I64), constant(True), first, graph, 3)
        batch.expect(str(writes_state), last)
    assert len(list_checked_cascades(batch, "rpi5", tmp_path, force_direct())) == 1


@pytest.mark.parametrize("algorithm", [force_direct, force_most_kernels])
def test_critical_pixel_stride_is_padded(algorithm, tmp_path):
    batch = make_batch("rpi5")
    wide = add_conv(batch, batch.input((2, 7, 5, 3)), 256, ops.Window.make_pointwise(), (7, 5))
    y = add_conv(batch, wide, 256, SAME_3X3, (7, 5), groups=256)
    batch.expect("y", add_conv(batch, y, 6, ops.Window.make_pointwise(), (7, 5)))
    (plan,) = lower_graph(batch.whole(), "rpi5", ["neon"]).plans
    views = [view for step in plan.steps for view in step.stage.inputs + step.stage.outputs]
    assert any(view.tensor.shape[-1] == 256 + 16 for view in views)
    assert list_checked_cascades(batch, "rpi5", tmp_path, algorithm())
