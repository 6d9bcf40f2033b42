"""Windows, norms, resizes, recurrences and attention with run-time extents, against ONNX Runtime.

Each axis that varies in a series is a symbol of its own, so operands never share an expression.
"""

from copy import deepcopy

import numpy as np
import pytest
from nbuild import NbuildError, passes
from nbuild.backends.base import Settings
from nbuild.ir import ops
from nbuild.target import load_target
from support.case_series import convert_series, make_series, run_series
from support.interpreter import ShapeError, interpret
from support.small_models import (
    assert_matches_onnx_runtime,
    random_floats,
    random_integers,
    seed_generator,
)

seed_generator(31)
SIZES = [(12, 9), (1, 1), (2, 7), (7, 4)]


def make_layer(body, make_feed, outputs="y", sizes=SIZES, **constants):
    """`make_feed` takes two sizes. It returns the shape of `x`, or a shape or array by name."""
    feeds = [make_feed(*pair) for pair in sizes]
    feeds = [feed if isinstance(feed, dict) else {"x": feed} for feed in feeds]
    arrays = [
        {name: random_floats(*x) if isinstance(x, tuple) else x for name, x in feed.items()}
        for feed in feeds
    ]
    return make_series(" ".join(body.split()), body, arrays, outputs, **constants)


def get_image_shape(height, width):
    return 1, 4, height, width


def get_large_image_shape(height, width):
    return 1 + height % 2, 4, height + 4, width + 4


def make_lengths(limit, count):
    return random_integers(0, limit + 1, count, dtype=np.int32)


def make_boxes(count, height, width):
    corners = np.sort(np.abs(random_floats(count, 2, 2)) * np.float32([width, height]) / 2, axis=1)
    return corners.reshape(count, 4)


WINDOWS = [
    *(
        make_layer(
            f"y = Conv<{attributes}>(x, w, b)",
            shape,
            w=random_floats(6, depth, 3, 3),
            b=random_floats(6),
        )
        for attributes, shape, depth in (
            ("pads = [1, 1, 1, 1]", lambda h, w: (h % 3, 4, h, w), 4),
            ("strides = [2, 3], dilations = [2, 1], group = 2", get_large_image_shape, 2),
            ('auto_pad = "SAME_UPPER", strides = [2, 3]', get_image_shape, 4),
            ('auto_pad = "SAME_LOWER", strides = [2, 2]', get_image_shape, 4),
        )
    ),
    make_layer(
        "p = Pad(x, pads) y = Conv<dilations = [3]>(p, w)",
        lambda n, _: (1, 4, n),
        pads=[0, 0, 2, 0, 0, 4],
        w=random_floats(2, 4, 3),
    ),
    *(
        make_layer(
            f"y = ConvTranspose<{attributes}>(x, w, b)",
            shape,
            w=random_floats(4, 3, *kernel),
            b=random_floats(3),
        )
        for attributes, shape, kernel in (
            ("strides = [4], pads = [2, 2]", lambda n, _: (1, 4, n), [8]),
            ("strides = [4], pads = [1, 1]", lambda n, _: (1, 4, n), [3]),
            (
                "strides = [2, 3], output_padding = [1, 0], dilations = [1, 2]",
                get_image_shape,
                [3, 2],
            ),
            ('strides = [2, 2], auto_pad = "SAME_UPPER"', get_image_shape, [3, 4]),
        )
    ),
    *(
        make_layer(f"y = {operator}<kernel_shape = [3, 2], {attributes}>(x)", shape, opset=19)
        for operator in ("MaxPool", "AveragePool")
        for attributes, shape in (
            ("strides = [3, 2]", get_large_image_shape),
            ("strides = [2, 3], pads = [1, 1, 2, 1], ceil_mode = 1", get_image_shape),
            ('strides = [2, 2], auto_pad = "SAME_UPPER"', get_image_shape),
            ("dilations = [2, 2], pads = [2, 1, 1, 1]", get_large_image_shape),
        )
    ),
    make_layer(
        """y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1],
        ceil_mode = 1, count_include_pad = 1>(x)""",
        get_image_shape,
        opset=19,
    ),
    make_layer(
        'y = LpPool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_LOWER">(x)',
        get_image_shape,
    ),
    make_layer("y = GlobalAveragePool(x) z = GlobalMaxPool(x)", get_image_shape, "y, z"),
    make_layer(
        """y, z = MaxPool<kernel_shape = [3, 3], strides = [2, 1], pads = [1, 1, 1, 1],
        storage_order = 1>(x)""",
        get_image_shape,
        "y, z",
    ),
    make_layer(
        """m, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(m, i)""",
        lambda h, w: (1, 2, 2 * h, 2 * w),
    ),
    make_layer(
        "s = Shape<start = 2>(image) y = Col2Im<pads = [1, 0, 0, 1]>(x, s, block)",
        lambda h, w: {"image": (1, 1, h, w), "x": (1, 8, h * w)},
        block=[2, 2],
    ),
]

NORMS = [
    make_layer(
        "y = InstanceNormalization(x, a, b)",
        get_large_image_shape,
        a=random_floats(4),
        b=random_floats(4),
    ),
    make_layer(
        "y = GroupNormalization<num_groups = 2>(x, a, b)",
        get_image_shape,
        opset=21,
        a=random_floats(4),
        b=random_floats(4),
    ),
    make_layer(
        "y, m, d = LayerNormalization<axis = 1>(x, a, b)",
        lambda n, m: {"x": (n, 3, m), "a": (3, m), "b": (3, m)},
        "y, m, d",
    ),
    make_layer("y = LpNormalization(x) z = LRN<size = 3>(x)", get_image_shape, "y, z"),
    make_layer(
        "y = BatchNormalization(x, a, a, a, v)",
        lambda n, m: (n - 1, 4, m),
        a=random_floats(4),
        v=[1.0, 2, 3, 4],
    ),
]

RESIZES = [
    *(
        make_layer(f'y = Resize<{attributes}>(x, "", s)', get_large_image_shape, s=[1, 1, *scales])
        for attributes, scales in (
            ('coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"', (2.0, 3)),
            ('nearest_mode = "round_prefer_ceil"', (0.5, 1.5)),
            ('coordinate_transformation_mode = "align_corners"', (2.0, 3)),
            ('mode = "linear"', (2.0, 1.3)),
            ('mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"', (0.25, 0.7)),
            ('mode = "linear", antialias = 1', (0.4, 0.5)),
        )
    ),
    *(
        make_layer(
            f's = Shape(like) y = Resize<{attributes}>(x, "", "", s)',
            lambda h, w: {"x": (1, 4, h, w), "like": (1, 4, 2 * w + 1, h)},
            opset=19,
        )
        for attributes in (
            'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"',
            'coordinate_transformation_mode = "align_corners"',
            'mode = "linear", coordinate_transformation_mode = "align_corners"',
            'mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric"',
            'mode = "cubic", exclude_outside = 1',
        )
    ),
    make_layer(
        'y = Resize<mode = "linear", antialias = 1, axes = [2, 3]>(x, "", "", s)',
        get_large_image_shape,
        s=[3, 6],
    ),
    *(
        make_layer(
            f"""y = Resize<mode = "linear", axes = [2, 3],
            keep_aspect_ratio_policy = "{policy}">(x, "", "", s)""",
            get_large_image_shape,
            s=[6, 7],
        )
        for policy in ("not_larger", "not_smaller")
    ),
    make_layer(
        """y = Resize<mode = "linear",
        coordinate_transformation_mode = "tf_crop_and_resize", axes = [2, 3],
        extrapolation_value = 9.0>(x, roi, "", s)""",
        get_large_image_shape,
        roi=[0.13, -0.21, 0.87, 0.79],
        s=[3, 4],
    ),
    make_layer(
        """a = Shape(like) b = Shape(x) c = Cast<to = 1>(a) d = Cast<to = 1>(b) s = Div(c, d)
        y = Upsample(x, s)""",
        lambda h, w: {"x": (1, 4, h, w), "like": (1, 4, 2 * h + 1, w + 3)},
        opset=9,
    ),
]


def make_recurrent_layer(operator, gate_count, attributes, outputs="y, h"):
    directions = 1 + ("bidirectional" in attributes)
    parameters = {
        "w": random_floats(directions, 4 * gate_count, 3),
        "r": random_floats(directions, 4 * gate_count, 4) / 2,
        "b": random_floats(directions, 8 * gate_count),
    }
    node = f"{outputs} = {operator}<hidden_size = 4, {attributes}>"
    return [
        make_layer(f"{node}(x, w, r, b)", lambda n, m: (n, m, 3), outputs, **parameters),
        make_layer(
            f"{node}(x, w, r, b, lengths, initial)",
            lambda n, m: {
                "x": (n, m, 3),
                "lengths": make_lengths(n, m),
                "initial": (directions, m, 4),
            },
            outputs,
            **parameters,
        ),
    ]


SEQUENCES = [
    *make_recurrent_layer("LSTM", 4, 'direction = "bidirectional"', "y, h, c"),
    *make_recurrent_layer("GRU", 3, 'direction = "reverse", linear_before_reset = 1'),
    *make_recurrent_layer("RNN", 1, 'direction = "forward"'),
    make_layer(
        """y, z = Scan<num_scan_inputs = 2, scan_input_directions = [0, 1],
        scan_input_axes = [0, 1],
        body = step (float[?] total, float[?] a, float[?] b) => (float[?] next, float[?] row) {
            row = Mul(a, b) next = Add(row, total)
        }>(start, p, q)""",
        lambda n, m: {"start": (m,), "p": (n, m), "q": (m, n)},
        "y, z",
    ),
    make_layer(
        "y = STFT(x, step, window)",
        lambda n, m: (m % 3 + 1, 5 * n + 3, 1),
        step=3,
        window=random_floats(8),
    ),
    make_layer(
        "y = DFT<onesided = 1>(x) z = DFT<inverse = 1>(x, size)",
        lambda n, m: (m, n, 1),
        "y, z",
        size=6,
    ),
    make_layer("y = DFT<inverse = 1>(x)", lambda n, m: (m, n, 2)),
    make_layer("y = Det(x)", lambda n, m: (n, (m + 1) // 2, (m + 1) // 2)),
    make_layer(
        """y = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 2,
        max_skip_count = 2, pool_int64s = [0, 1, 0, 1, 1, 1], ngram_counts = [0, 2],
        ngram_indexes = [0, 1, 2, 3]>(x)""",
        lambda n, m: {"x": random_integers(0, 3, m, n)},
    ),
]

SAMPLING = [
    *(
        make_layer(
            f"y = GridSample<{attributes}>(x, grid)",
            lambda h, w: {"x": (h % 2 + 1, 2, h, w), "grid": (h % 2 + 1, w, 3, 2)},
        )
        for attributes in (
            'padding_mode = "zeros"',
            'padding_mode = "reflection"',
            'mode = "nearest", padding_mode = "border", align_corners = 1',
        )
    ),
    *(
        make_layer(
            f"""y = RoiAlign<output_height = 2, output_width = 3,
            sampling_ratio = {ratio}>(x, boxes, indices)""",
            lambda h, w, batch_size=batch_size: {
                "x": (batch_size, 2, h + 2, w + 2),
                "boxes": make_boxes(h - 1, h, w),
                "indices": random_integers(0, batch_size, h - 1),
            },
        )
        for ratio, batch_size in ((0, 1), (2, 2))
    ),
    make_layer(
        "y = MaxRoiPool<pooled_shape = [2, 2]>(x, boxes)",
        lambda h, w: {
            "x": (1, 2, h + 2, w + 2),
            "boxes": np.pad(make_boxes(w, h, w), [(0, 0), (1, 0)]),
        },
    ),
]


def make_bytes(*shape):
    return random_integers(0, 256, *shape, dtype=np.uint8)


QUANTIZED = [
    make_layer("y, s, z = DynamicQuantizeLinear(x)", lambda n, m: (n, m), "y, s, z"),
    make_layer(
        "y = DequantizeLinear<axis = 0>(x, s, z)",
        lambda n, m: {"x": make_bytes(n, m), "s": (n,), "z": make_bytes(n)},
    ),
    make_layer(
        "y = DequantizeLinear<block_size = 4>(x, s)",
        lambda n, m: {"x": make_bytes(m, n), "s": (m, (n + 3) // 4)},
        opset=21,
    ),
    make_layer(
        "y = ConvInteger<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, z)",
        lambda h, w: {"x": make_bytes(1, 4, h, w), "z": make_bytes()},
        w=make_bytes(3, 4, 3, 3),
    ),
    make_layer(
        "y = MatMulInteger(a, b, z, z)",
        lambda n, m: {"a": make_bytes(n, m), "b": make_bytes(m, 3)},
        z=np.uint8(9),
    ),
    make_layer(
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s)",
        lambda n, m: (m, n, 8),
        w=make_bytes(8, 5),
        s=0.01,
    ),
]

ROTARY = {"cos": np.cos(angles := random_floats(32, 8)), "sin": np.sin(angles)}


def make_cache_feed(query_count, past_length):
    """A prompt has no past. Its total length is both a mask's extent and an input."""
    total = past_length + query_count
    return {
        "q": (1, query_count, 64),
        **dict.fromkeys(("k", "v"), (1, query_count, 32)),
        **dict.fromkeys(("past_k", "past_v"), (1, 2, past_length, 16)),
        "last": np.int32([total - 1]),
        "mask": (1, total),
        "total": np.array(total, np.int32),
        "positions": random_integers(0, 20, 1, query_count),
    }


CACHE_SIZES = [(5, 0), (1, 5), (3, 6), (1, 0)]
ATTENTION = [
    make_layer(
        """y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w,
        b, ends, past)""",
        lambda n, m: {
            "x": (n % 2 + 1, n, 6),
            "ends": make_lengths(m - 1, n % 2 + 1) + 1,
            "past": (2, n % 2 + 1, 2, m, 4),
        },
        "y, present",
        w=random_floats(6, 24),
        b=random_floats(24),
    ),
    make_layer(
        """y, a, b = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, "", "",
        bias, past_k, past_v)""",
        lambda n, m: {
            **dict.fromkeys("qkv", (1, n, 8)),
            "bias": (1, 2, n, n + m - 1),
            **dict.fromkeys(("past_k", "past_v"), (1, 2, m - 1, 4)),
        },
        "y, a, b",
    ),
    make_layer(
        "y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, b, mask)",
        lambda n, m: {
            "q": (n % 2 + 1, n, 8),
            **dict.fromkeys("kv", (n % 2 + 1, m, 8)),
            "mask": np.int32(np.arange(m) % 3 < 2)[None].repeat(n % 2 + 1, 0),
        },
        b=random_floats(24),
    ),
    *(
        make_layer(
            f"""s = Shape<start = 1>(mask) length = Cast<to = 6>(s)
            y, a, b = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2,
            do_rotary = 1>(q, k, v, past_k, past_v, last, {inputs})""",
            make_cache_feed,
            "y, a, b",
            CACHE_SIZES,
            **ROTARY,
        )
        for inputs in ("length, cos, sin", "total, cos, sin, positions")
    ),
    make_layer(
        """y = com.microsoft.RotaryEmbedding(x, p, cos, sin)
        z = com.microsoft.RotaryEmbedding<interleaved = 1>(x, first, cos, sin)""",
        lambda n, m: {"x": (m, n, 32), "p": random_integers(0, 32, m, n), "first": np.int64([m])},
        "y, z",
        **ROTARY,
    ),
    make_layer(
        """e, z = com.microsoft.EmbedLayerNormalization(ids, "", words, positions, "", a, b, mask)
        y = com.microsoft.SkipLayerNormalization(e, skip, a, b)""",
        lambda n, m: {
            "ids": random_integers(0, 9, m, n, dtype=np.int32),
            "mask": np.ones((m, n), np.int32),
            "skip": (m, n, 8),
        },
        "y, z",
        words=random_floats(9, 8),
        positions=random_floats(12, 8),
        a=random_floats(8),
        b=random_floats(8),
    ),
]

SERIES = [*WINDOWS, *NORMS, *RESIZES, *SEQUENCES, *SAMPLING, *QUANTIZED, *ATTENTION]


def compile_series(series):
    graph = convert_series(deepcopy(series[0].model), [case.feed for case in series])
    return passes.optimize(graph, Settings(load_target("rpi5")))


@pytest.mark.parametrize("series", SERIES, ids=lambda series: series[0].name)
def test_layer_matches_onnx_runtime(series):
    graph = compile_series(series)
    for case in series:
        assert_matches_onnx_runtime(case, interpret(graph, case.feed))


def test_run_time_pads_and_tables_in_neon_kernels():
    selected = [
        make_layer(body, get_image_shape, w=random_floats(4, 4, 3, 3), scales=[1, 1, 1.3, 2])
        for body in (
            'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)',
            'y = Resize<mode = "linear">(x, "", scales)',
        )
    ]
    for series, results in zip(selected, run_series(selected, "aarch64"), strict=True):
        for case, outputs in zip(series, results, strict=True):
            assert_matches_onnx_runtime(case, outputs)


def test_empty_sequence_keeps_the_initial_state():
    series = make_layer(
        'y, h = GRU<hidden_size = 2, direction = "bidirectional">(x, w, r, "", "", initial)',
        lambda n, m: {"x": (n - 1, m, 3), "initial": (2, m, 2)},
        "y, h",
        w=random_floats(2, 6, 3),
        r=random_floats(2, 6, 2),
    )
    outputs, state = interpret(compile_series(series), series[1].feed)
    assert outputs.shape == (0, 2, 1, 2)
    np.testing.assert_array_equal(state, series[1].feed["initial"])


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (
            make_layer("y = Conv(x, w)", lambda n, _: (1, 1, n), w=random_floats(1, 1, 3)),
            "kernel of extent 3 must fit the padded input on spatial axis 0: .* got -1",
        ),
        (
            make_layer("y = MaxPool<kernel_shape = [2], strides = [2]>(x)", lambda n, _: (1, 1, n)),
            "kernel of extent 2 must fit the padded input on spatial axis 0: .* got 0",
        ),
        (
            make_layer("y = STFT(x, n, w)", lambda n, _: (1, n, 1), n=2, w=random_floats(4)),
            "frame_length is 4, and must be at most the signal's length, 1",
        ),
        (
            make_layer('y = Resize(x, "", "", s)', lambda n, _: (n - 1,), s=[3]),
            "the output length of an empty axis must be 0; got 3",
        ),
    ],
    ids=["Conv", "MaxPool", "STFT", "Resize"],
)
def test_short_input_fails_the_run(series, message):
    graph = compile_series(series)
    assert_matches_onnx_runtime(series[0], interpret(graph, series[0].feed))
    with pytest.raises(ShapeError, match=message):
        interpret(graph, series[1].feed)


def test_fixed_output_shape_of_a_dynamic_input_is_refused():
    series = make_layer(
        "y = ConvTranspose<strides = [2], output_shape = [9]>(x, w)",
        lambda n, _: (1, 1, n),
        w=random_floats(1, 1, 3),
    )
    with pytest.raises(NbuildError, match="requires a static input length on spatial axis 0"):
        compile_series(series)


@pytest.mark.parametrize("operands", ['"", scales', '"", "", sizes'])
def test_integer_upsampling_is_one_copy(operands):
    body = f"s = Shape(x) sizes = Mul(s, factors) y = Resize(x, {operands})"
    series = make_layer(body, get_image_shape, scales=[1.0, 1, 2, 2], factors=[1, 1, 2, 2])
    assert [op.kind for op in compile_series(series).ops if not isinstance(op, ops.RuntimeOp)] == [
        "map"
    ]
