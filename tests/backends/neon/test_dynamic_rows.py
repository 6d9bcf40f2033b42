"""Algorithms and cascades on dynamic images. tests/layers has the direct kernels."""

import os
from unittest import mock

from layers.dynamic_windows import (
    BATCH,
    HEIGHT,
    RUNS,
    WIDTH,
    add_conv_layer,
    draw_dynamic_window,
    draw_image,
)
from nbuild.backends.neon.schedule import gemm_tiling
from nbuild.ir.dims import make_dim
from nbuild.ir.dtypes import F32, I8
from support.dynamic_batch import DynamicBatch
from support.neon import (
    add_conv,
    force_cascades,
    force_most_kernels,
    force_winograd,
    requantize,
    write_tiny_cache_target,
)

SEED = int(os.environ.get("LAYER_SEED", 0))
UNIT_STEPS = {"strides": (1, 1), "dilations": (1, 1)}


def count_stages(stages, family):
    return sum(name.startswith("neon:") and family in name for name in stages)


def test_winograd(tmp_path):
    batch = DynamicBatch(SEED)
    for dtype, size in [(F32, (batch.between(1, 2), batch.between(2, 5))), (I8, (3, 1))]:
        x = batch.input((batch.pick(1, BATCH), HEIGHT, batch.pick(WIDTH, WIDTH, 9), 9), dtype)
        add_conv_layer(batch, x, size, 8, **UNIT_STEPS)
    stages = batch.build_and_check("rpi5", tmp_path, RUNS, force_winograd(batch))
    assert count_stages(stages, "winograd_input") == len(batch.layers)


def test_folded_winograd(tmp_path):
    batch = DynamicBatch(SEED)
    for dtype, tap_count in [(F32, batch.between(2, 9)), (I8, 3)]:
        x = batch.input((batch.pick(1, BATCH), 1, make_dim("t", 0, 400), 9), dtype)
        dilations = (1, batch.pick(2, 5, 12))
        add_conv_layer(batch, x, (1, tap_count), 10, strides=(1, 1), dilations=dilations)
    runs = [{"n": 1 + length % 2, "t": length} for length in (400, 0, 1, 5, 96, 97, 211)]
    target = write_tiny_cache_target("rpi5", tmp_path)
    stages = batch.build_and_check(target, tmp_path, runs, force_winograd(batch), force_cascades())
    assert count_stages(stages, "cascade_winograd_input1x") == len(batch.layers)


def test_few_pixels_span_several_panels(tmp_path):
    batch = DynamicBatch(SEED)
    x = batch.input((1, 1, WIDTH, batch.between(4, 9)), batch.pick(F32, I8))
    add_conv_layer(batch, x, (1, 1), batch.between(130, 160), **UNIT_STEPS)
    narrow_panels = mock.patch.multiple(gemm_tiling, _MAX_VECTORS=batch.between(1, 3), _configs={})
    batch.build_and_check("rpi5", tmp_path, RUNS[:6], narrow_panels)
    sources = "".join(path.read_text() for path in tmp_path.glob("src/**/kernels*.c"))
    assert "first_panel" in sources


def test_cache_blocks_and_split_k(tmp_path):
    batch = DynamicBatch(SEED)
    for size in [(1, 1), (1, 2)]:
        add_conv_layer(batch, draw_image(batch, 35), size, 40)
    target = write_tiny_cache_target("aarch64", tmp_path)
    stages = batch.build_and_check(target, tmp_path, RUNS, force_most_kernels())
    assert count_stages(stages, "_f32_") > len(batch.layers)


def test_cascade(tmp_path):
    batch = DynamicBatch(SEED)
    dtype = batch.pick(F32, I8)
    y = batch.input((BATCH, HEIGHT, WIDTH, 8), dtype)
    strided = {"strides": (batch.pick(1, 2), 2), "dilations": (1, 1)}
    for groups, options in [(1, UNIT_STEPS), (8, strided), (1, {})]:
        y = add_conv(batch, y, 8, *draw_dynamic_window(batch, y, (3, 3), **options), groups)
        y = requantize(batch, y, 72 // groups) if dtype == I8 else y
    batch.expect("chain", y)
    target = write_tiny_cache_target("rpi5", tmp_path)
    stages = batch.build_and_check(target, tmp_path, RUNS, force_winograd(batch), force_cascades())
    (cascade,) = (name for name in stages if "cascade" in name)
    assert "winograd_output" in cascade and "depthwise" in cascade
