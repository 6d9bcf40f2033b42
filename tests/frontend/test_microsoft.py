"""The com.microsoft operators, compared with ONNX Runtime, which defines them."""

import numpy as np
import pytest
from nbuild.frontend.onnx.registry import HANDLERS
from nbuild.frontend.onnx.structure import get_operator_name
from onnx import helper
from support.model_cases import run_together
from support.small_models import (
    RuntimeInput,
    assert_matches_onnx_runtime,
    make_node_case,
    random_floats,
    random_integers,
)


def make_job(name, *operands, **attributes):
    return make_node_case(f"com.microsoft.{name}", *operands, **attributes)


def make_input(*shape):
    return RuntimeInput(random_floats(*shape))


def make_uint8(*shape):
    return random_integers(0, 256, *shape, dtype=np.uint8)


def make_int8(*shape):
    return random_integers(-60, 60, *shape, dtype=np.int8)


def make_scales(*shape):
    return np.abs(random_floats(*shape)) / 200 + np.float32(0.002)


# Pairs of a scale and a zero point.
A, B, OUT = (0.021, np.uint8(120)), (0.033, np.uint8(77)), (0.047, np.uint8(101))
UNIT_RANGE = 1 / 256, np.uint8(0)
MASK = np.int32([[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]])
QKV = random_floats(8, 24) / 3, random_floats(24)
ROTARY_CACHES = np.cos(random_floats(9, 8)), np.sin(random_floats(9, 8))
GAMMA_BETA = random_floats(8), random_floats(8)
IDS = (
    RuntimeInput(random_integers(0, 9, 2, 5, dtype=np.int32)),
    RuntimeInput(random_integers(0, 2, 2, 5, dtype=np.int32)),
)
ZERO_POINTS = [np.uint8(128)] * 5


def make_softmax_job(opset):
    job = make_job("QLinearSoftmax", RuntimeInput(make_uint8(2, 3, 4)), *A, *UNIT_RANGE, axis=1)
    job.model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    return job


QUANTIZED_JOBS = [
    make_job("QuantizeLinear", make_input(2, 3, 4), *A),
    make_job(
        "QLinearAdd",
        RuntimeInput(make_uint8(2, 3, 4)),
        *A,
        RuntimeInput(make_uint8(3, 1)),
        *B,
        *OUT,
    ),
    make_job(
        "QLinearAdd",
        RuntimeInput(make_int8(9)),
        0.02,
        np.int8(0),
        make_int8(9),
        0.03,
        np.int8(-5),
        0.041,
    ),
    make_job("QLinearMul", RuntimeInput(make_uint8(2, 3, 4)), *A, make_uint8(4), *B, *OUT),
    make_job("QLinearSigmoid", RuntimeInput(make_uint8(40)), *A, *UNIT_RANGE),
    make_job("QLinearLeakyRelu", RuntimeInput(make_uint8(40)), *A, *OUT, alpha=0.2),
    *map(make_softmax_job, (11, 13)),
    make_job(
        "QLinearAveragePool",
        RuntimeInput(make_uint8(1, 3, 7, 6)),
        *A,
        *B,
        kernel_shape=[3, 2],
        pads=[1] * 4,
    ),
    make_job(
        "QLinearAveragePool",
        RuntimeInput(make_uint8(1, 7, 6, 3)),
        *A,
        *B,
        kernel_shape=[3, 2],
        channels_last=1,
    ),
    make_job(
        "QLinearAveragePool",
        RuntimeInput(make_uint8(1, 3, 8, 7)),
        *A,
        *B,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[0, 1, 0, 0],
        ceil_mode=1,
        count_include_pad=1,
    ),
    make_job(
        "QLinearGlobalAveragePool", RuntimeInput(make_uint8(2, 3, 7, 6)), *A, *B, channels_last=0
    ),
    make_job(
        "QLinearGlobalAveragePool", RuntimeInput(make_uint8(2, 3, 7, 6)), *A, *B, channels_last=1
    ),
    make_job(
        "QLinearConcat",
        *B,
        RuntimeInput(make_uint8(2, 3)),
        *A,
        RuntimeInput(make_uint8(2, 5)),
        *B,
        axis=-1,
    ),
    make_job(
        "QLinearWhere",
        RuntimeInput(random_floats(9) > 0),
        RuntimeInput(make_uint8(9)),
        *A,
        RuntimeInput(make_uint8(9)),
        *B,
        *OUT,
    ),
    make_job(
        "QLinearConv",
        RuntimeInput(make_uint8(1, 5, 6, 3)),
        *A,
        make_int8(4, 3, 3, 3),
        make_scales(4),
        np.zeros(4, "i1"),
        *OUT,
        np.int32([5, -900, 70, 0]),
        channels_last=1,
        pads=[1] * 4,
    ),
    make_job(
        "QGemm",
        RuntimeInput(make_uint8(3, 8)),
        *A,
        make_int8(5, 8),
        make_scales(5),
        np.zeros(5, "i1"),
        np.int32([1, -500, 900, 0, 7]),
        *OUT,
        transB=1,
        alpha=0.5,
    ),
    make_job(
        "NhwcMaxPool",
        RuntimeInput(make_uint8(1, 7, 6, 3)),
        kernel_shape=[2, 3],
        strides=[2, 2],
        ceil_mode=1,
    ),
]
FLOAT_JOBS = [
    make_job(
        "DequantizeLinear", RuntimeInput(make_uint8(2, 3, 4)), make_scales(3), make_uint8(3), axis=1
    ),
    make_job(
        "QGemm",
        RuntimeInput(make_uint8(8, 3)),
        *A,
        make_int8(8, 5),
        0.01,
        np.int8(0),
        np.int32([9, -70, 0, 3, 1]),
        transA=1,
        alpha=0.5,
    ),
    make_job(
        "MatMulIntegerToFloat",
        RuntimeInput(make_uint8(2, 3, 8)),
        make_int8(8, 5),
        RuntimeInput(0.02),
        make_scales(5),
        RuntimeInput(np.uint8(9)),
        make_int8(5),
        random_floats(5),
    ),
    make_job(
        "DynamicQuantizeMatMul",
        make_input(2, 3, 8),
        make_int8(8, 5),
        make_scales(5),
        None,
        random_floats(5),
    ),
    make_job(
        "DynamicQuantizeLSTM",
        make_input(4, 1, 6),
        make_int8(2, 6, 20),
        make_int8(2, 5, 20),
        random_floats(2, 40),
        None,
        make_input(2, 1, 5),
        None,
        None,
        make_scales(2, 20),
        np.zeros((2, 20), "i1"),
        make_scales(2),
        np.zeros(2, "i1"),
        hidden_size=5,
        direction="bidirectional",
        outputs=3,
    ),
    make_job(
        "FusedConv",
        make_input(1, 3, 6, 5),
        random_floats(4, 3, 3, 3),
        random_floats(4),
        activation="Relu",
    ),
    make_job(
        "FusedConv",
        make_input(1, 3, 6, 5),
        random_floats(4, 3, 1, 1),
        random_floats(4),
        make_input(1, 4, 6, 5),
        activation="Clip",
        activation_params=[-0.5, 1.0],
    ),
    make_job(
        "FusedConv",
        make_input(1, 3, 6),
        random_floats(4, 3, 3),
        activation="HardSigmoid",
        activation_params=[0.3, 0.4],
    ),
    make_job(
        "FusedGemm",
        make_input(3, 8),
        random_floats(5, 8),
        random_floats(5),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.3,
    ),
    make_job(
        "FusedMatMul", make_input(2, 8, 3), make_input(2, 5, 8), transA=1, transB=1, alpha=0.3
    ),
    make_job("FusedMatMul", make_input(3, 2, 8), make_input(8, 2, 5), transBatchA=1, transBatchB=1),
    make_job("TransposeMatMul", make_input(3, 8), random_floats(5, 8), transB=1),
    make_job("Gelu", make_input(20)),
    make_job("BiasGelu", make_input(3, 8), random_floats(8)),
    make_job("FastGelu", make_input(3, 8), random_floats(8)),
    make_job("QuickGelu", make_input(20), alpha=1.5),
    make_job(
        "GridSample",
        make_input(1, 2, 4, 5),
        make_input(1, 3, 3, 2),
        mode="bicubic",
        padding_mode="border",
    ),
    make_job(
        "SkipLayerNormalization",
        make_input(2, 5, 8),
        make_input(5, 8),
        *GAMMA_BETA,
        random_floats(8),
        outputs=[1, 0, 0, 1],
    ),
    make_job(
        "SkipSimplifiedLayerNormalization",
        make_input(2, 5, 8),
        make_input(2, 5, 8),
        random_floats(8),
        epsilon=0.1,
    ),
    make_job(
        "EmbedLayerNormalization",
        *IDS,
        random_floats(9, 8),
        random_floats(7, 8),
        random_floats(2, 8),
        *GAMMA_BETA,
        RuntimeInput(MASK),
        outputs=3,
    ),
    make_job(
        "QEmbedLayerNormalization",
        *IDS,
        make_uint8(9, 8),
        make_uint8(7, 8),
        make_uint8(2, 8),
        make_uint8(8),
        make_uint8(8),
        RuntimeInput(MASK),
        0.01,
        0.02,
        0.03,
        0.01,
        0.02,
        *ZERO_POINTS,
        outputs=2,
    ),
    make_job("Attention", make_input(2, 5, 8), *QKV, RuntimeInput(MASK), num_heads=2),
    make_job(
        "Attention",
        make_input(2, 5, 8),
        *QKV,
        RuntimeInput(np.int32([4, 2])),
        num_heads=2,
        scale=0.2,
    ),
    make_job(
        "Attention", make_input(2, 5, 8), *QKV, RuntimeInput(np.int32([4, 5, 1, 2])), num_heads=4
    ),
    make_job(
        "Attention",
        make_input(2, 5, 8),
        *QKV,
        None,
        None,
        make_input(1, 2, 5, 5),
        num_heads=2,
        qkv_hidden_sizes=[6, 6, 12],
    ),
    make_job(
        "Attention",
        make_input(2, 5, 8),
        *QKV,
        None,
        make_input(2, 2, 2, 3, 4),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    make_job(
        "QAttention",
        RuntimeInput(make_uint8(2, 5, 8)),
        make_int8(8, 24),
        random_floats(24),
        0.02,
        0.005,
        RuntimeInput(MASK),
        np.uint8(120),
        np.int8(0),
        num_heads=2,
    ),
    make_job(
        "MultiHeadAttention",
        make_input(2, 3, 8),
        make_input(2, 5, 8),
        make_input(2, 5, 8),
        random_floats(24),
        RuntimeInput(MASK),
        make_input(2, 2, 3, 5),
        num_heads=2,
    ),
    make_job(
        "MultiHeadAttention",
        make_input(2, 3, 8),
        make_input(2, 3, 8),
        make_input(2, 3, 8),
        None,
        None,
        None,
        make_input(2, 2, 4, 4),
        make_input(2, 2, 4, 4),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    make_job("RotaryEmbedding", make_input(2, 3, 32), RuntimeInput([4]), *ROTARY_CACHES),
    make_job(
        "RotaryEmbedding",
        make_input(2, 2, 3, 20),
        RuntimeInput(random_integers(0, 9, 2, 3)),
        *ROTARY_CACHES,
        interleaved=1,
        rotary_embedding_dim=16,
        num_heads=2,
    ),
    make_job(
        "GroupQueryAttention",
        make_input(1, 4, 64),
        make_input(1, 4, 32),
        make_input(1, 4, 32),
        None,
        None,
        RuntimeInput(np.int32([3])),
        np.int32(4),
        *ROTARY_CACHES,
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
        outputs=3,
    ),
    make_job(
        "GroupQueryAttention",
        make_input(2, 1, 128),
        None,
        None,
        make_input(2, 2, 5, 16),
        make_input(2, 2, 5, 16),
        RuntimeInput(np.int32([5, 5])),
        np.int32(6),
        *ROTARY_CACHES,
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
        local_window_size=3,
        softcap=2.0,
        outputs=3,
    ),
    *(
        make_job(
            "RotaryEmbedding",
            make_input(*shape),
            RuntimeInput(random_integers(0, 9, 2, 3)),
            *ROTARY_CACHES,
            num_heads=2,
            rotary_embedding_dim=8,
            interleaved=interleaved,
        )
        for shape, interleaved in (((2, 3, 32), 0), ((2, 2, 3, 16), 1))
    ),
    *(
        make_job(
            "GroupQueryAttention",
            make_input(1, 4, 64),
            make_input(1, 4, 32),
            make_input(1, 4, 32),
            None,
            None,
            RuntimeInput(np.int32([3])),
            np.int32(4),
            *inputs,
            num_heads=4,
            kv_num_heads=2,
            outputs=3,
            **attributes,
        )
        for inputs, attributes in (
            ([], {"causal": 0, "scale": 0.1}),
            ([], {"smooth_softmax": 1}),
            ([None, None, None, make_input(1, 4, 4, 4), random_floats(4)], {"softcap": 2.0}),
            (
                [*ROTARY_CACHES, RuntimeInput([[2, 7, 1, 5]])],
                {"do_rotary": 1, "rotary_interleaved": 1},
            ),
        )
    ),
    make_job(
        "FusedGemm",
        make_input(8, 3),
        random_floats(8, 5),
        random_floats(5),
        transA=1,
        alpha=0.5,
        beta=2.0,
        activation="HardSigmoid",
        activation_alpha=0.3,
        activation_beta=0.4,
    ),
    make_job(
        "FusedGemm",
        make_input(3, 8),
        random_floats(8, 5),
        activation="Selu",
        activation_alpha=1.2,
        activation_gamma=0.7,
    ),
    make_job(
        "MatMulNBits",
        make_input(3, 40),
        make_uint8(5, 3, 8),
        make_scales(15),
        make_uint8(10),
        None,
        random_floats(5),
        K=40,
        N=5,
        bits=4,
        block_size=16,
    ),
    make_job(
        "MatMulNBits",
        make_input(3, 32),
        make_uint8(5, 2, 16),
        make_scales(5, 2),
        K=32,
        N=5,
        bits=8,
        block_size=16,
    ),
    make_job(
        "GatherBlockQuantized",
        make_uint8(6, 16),
        RuntimeInput([[5, 0, 2]]),
        make_scales(6, 2),
        block_size=16,
    ),
]
JOBS = QUANTIZED_JOBS + FLOAT_JOBS


@pytest.fixture(scope="module")
def results():
    return run_together(JOBS)


@pytest.mark.parametrize("index", range(len(JOBS)), ids=[job.name for job in JOBS])
def test_result_matches_reference(results, index):
    assert_matches_onnx_runtime(
        JOBS[index], results[index], 1 if index < len(QUANTIZED_JOBS) else 2e-5
    )


def test_every_operator_has_a_case():
    tested = {get_operator_name(job.model.graph.node[0]) for job in JOBS}
    assert {name for name in HANDLERS if name.startswith("com.microsoft.")} == tested
