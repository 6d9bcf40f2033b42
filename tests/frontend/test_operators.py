"""Cases that ONNX's node tests omit: old opsets, rare attributes and exporters' patterns."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.model_cases import run_together
from support.small_models import (
    RuntimeInput,
    assert_matches_onnx_runtime,
    make_graph_case,
    make_node_case,
    random_floats,
    random_integers,
)


def make_input(*shape):
    return RuntimeInput(random_floats(*shape))


ROIS = np.array([[0.3, 1.2, 7.7, 5.1], [-3, -2, 4, 3], [5, 4, 30, 20], [2, 2, 2.2, 2.1]], "f")
BATCH_INDICES = np.array([1, 0, 0, 1])
INT4_WEIGHTS = helper.make_tensor(
    "w", TensorProto.INT4, [4, 3], random_integers(-8, 8, 12).tolist()
)

JOBS = [
    make_node_case(
        "Upsample", make_input(1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7
    ),
    make_node_case("Upsample", make_input(1, 2, 3, 4), [1.0, 1.0, 2.0, 3.0], opset=9),
    make_node_case("Resize", make_input(1, 2, 7, 9), [1.0, 1.0, 0.6, 0.5], opset=10),
    make_node_case(
        "Resize",
        RuntimeInput(random_integers(0, 255, 1, 2, 3, 4, dtype="u1")),
        None,
        [1.0, 1.0, 2.0, 2.0],
    ),
    make_node_case(
        "Resize", make_input(1, 2, 9, 8), None, None, [1, 2, 4, 3], mode="cubic", antialias=1
    ),
    make_node_case(
        "Resize", make_input(1, 1, 3, 4, 2), None, [1.0, 1.0, 2.0, 1.5, 3.0], mode="linear"
    ),
    make_node_case("Clip", make_input(9), min=0.1, opset=7),
    make_node_case("Pad", make_input(2, 3), pads=[0, 2, 1, -1], value=2.5, opset=7),
    make_node_case("Pad", make_input(2, 5), [0, 3, 1, 2], mode="reflect"),
    make_node_case("Slice", make_input(4, 5), starts=[1, -9], ends=[2**40, -1], opset=7),
    make_node_case("Split", make_input(7, 2), outputs=3, num_outputs=3),
    make_node_case("TopK", make_input(4, 5), k=2, axis=0, outputs=2, opset=9),
    make_node_case(
        "Scatter", make_input(3, 3), RuntimeInput([[2, 0, 1]]), make_input(1, 3), opset=9
    ),
    make_node_case(
        "BatchNormalization",
        make_input(2, 3, 4),
        *np.abs(random_floats(4, 3, 4)),
        spatial=0,
        opset=7,
    ),
    make_node_case(
        "SimplifiedLayerNormalization",
        make_input(2, 3, 4),
        random_floats(3, 4),
        axis=1,
        epsilon=0.1,
    ),
    make_node_case(
        "RMSNormalization",
        make_input(2, 4),
        random_floats(4),
        stash_type=TensorProto.DOUBLE,
        opset=23,
    ),
    make_node_case("GlobalLpPool", make_input(2, 3, 4, 2), p=3),
    make_node_case(
        "TfIdfVectorizer",
        RuntimeInput([1, 2, 2, 5]),
        mode="TFIDF",
        min_gram_length=1,
        max_gram_length=1,
        max_skip_count=0,
        ngram_counts=[0],
        ngram_indexes=[0, 1],
        pool_int64s=[2, 5],
        weights=[0.5, 3.0],
    ),
    make_node_case("Hardmax", make_input(2, 3, 4), opset=11),
    make_node_case("LogSoftmax", make_input(2, 3, 4), axis=0, opset=11),
    make_node_case("Dropout", make_input(5), ratio=0.3, opset=7),
    make_node_case("PRelu", make_input(2, 3, 4), random_floats(1), opset=7),
    make_node_case("LRN", make_input(1, 6, 3, 2), size=5, alpha=0.3),
    make_node_case("MeanVarianceNormalization", make_input(2, 3, 4, 2), opset=9),
    make_node_case(
        "MaxPool",
        make_input(2, 2, 6, 7),
        kernel_shape=[2, 3],
        dilations=[2, 1],
        pads=[1, 0, 0, 2],
        strides=[2, 2],
        ceil_mode=1,
        outputs=2,
    ),
    make_node_case(
        "ConvTranspose",
        make_input(1, 4, 3, 4),
        random_floats(4, 3, 3, 2),
        random_floats(6),
        group=2,
        strides=[2, 3],
        output_shape=[6, 11],
    ),
    make_node_case(
        "ConvTranspose", make_input(1, 2, 5), random_floats(2, 3, 40), strides=[20], pads=[10, 10]
    ),
    make_node_case(
        "ConvInteger",
        RuntimeInput(random_integers(0, 255, 1, 2, 4, 4, dtype="u1")),
        random_integers(0, 255, 3, 2, 3, 3, dtype="u1"),
        RuntimeInput(np.uint8(130)),
        np.uint8(7),
        pads=[1] * 4,
    ),
    make_node_case(
        "Gemm", make_input(3, 2), random_floats(3, 4), random_floats(1), transA=1, opset=7
    ),
    make_node_case("MatMul", make_input(4), make_input(2, 3, 4, 5)),
    make_node_case("MatMul", RuntimeInput(random_integers(-9, 9, 2, 3)), random_integers(-9, 9, 3)),
    make_node_case(
        "Einsum",
        make_input(2, 3, 3),
        make_input(3, 4),
        make_input(4, 5, 2),
        equation="bii,ij,jkb->kb",
    ),
    make_node_case(
        "Einsum", make_input(2, 1, 3, 4), make_input(1, 5, 4, 2), equation="...Aj, ...jb -> ...bA"
    ),
    make_node_case("Det", make_input(2, 3, 5, 5)),
    make_node_case("Det", RuntimeInput([[0.0, 1.0, 2.0], [0.0, 3.0, 4.0], [0.0, 5.0, 7.0]])),
    make_node_case("DFT", make_input(2, 6, 3, 2), 9, axis=1, inverse=1),
    make_node_case("DFT", make_input(2, 9, 1), 8, onesided=1),
    make_node_case("STFT", make_input(2, 50, 1), 7, np.hanning(16).astype("f")),
    make_node_case("STFT", make_input(1, 40, 1), 20, None, 12, onesided=0),
    make_node_case("MelWeightMatrix", 10, 256, 16000, 20.0, 7600.0),
    *(
        make_node_case(
            "GridSample",
            make_input(2, 3, 4, 5),
            make_input(2, 3, 6, 2),
            mode=mode,
            padding_mode=padding,
            align_corners=aligns,
            opset=20,
        )
        for mode in ("nearest", "linear", "cubic")
        for padding, aligns in (("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1))
    ),
    *(
        make_node_case(
            "RoiAlign",
            make_input(2, 3, 7, 9),
            RuntimeInput(ROIS),
            RuntimeInput(BATCH_INDICES),
            output_height=2,
            output_width=3,
            sampling_ratio=ratio,
            mode=mode,
            opset=opset,
        )
        for ratio, mode, opset in ((0, "avg", 16), (0, "avg", 10), (2, "avg", 16), (1, "max", 10))
    ),
    make_node_case(
        "MaxRoiPool",
        make_input(2, 3, 7, 9),
        RuntimeInput(np.c_[BATCH_INDICES, ROIS].astype("f")),
        pooled_shape=[2, 3],
    ),
    make_node_case(
        "LSTM",
        make_input(4, 3, 2),
        random_floats(1, 8, 2),
        random_floats(1, 8, 2),
        None,
        RuntimeInput(np.array([4, 0, 2], "i4")),
        make_input(1, 3, 2),
        hidden_size=2,
        direction="reverse",
        activations=["HardSigmoid", "LeakyRelu", "Softsign"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
        outputs=3,
    ),
    make_node_case("Mod", RuntimeInput(random_integers(-9, 9, 20)), RuntimeInput([3, -4] * 10)),
    make_node_case(
        "Pow", RuntimeInput(random_integers(-3, 4, 9)), RuntimeInput(random_integers(0, 4, 9))
    ),
    make_node_case("Cast", RuntimeInput([-1.7, -0.2, 0.0, 2.9]), to=TensorProto.BOOL),
    make_node_case("ReduceMean", RuntimeInput(random_integers(-9, 9, 3, 4, dtype="i4")), [1]),
    make_node_case("ReduceSum", make_input(2, 0, 3), [1]),
    make_node_case("Expand", RuntimeInput(random_floats()), [2, 1, 3]),
    make_node_case("Compress", make_input(5, 2), [True, False, True], axis=0),
    make_node_case("Unique", [2, 1, 1, 3, 2, 0], sorted=0, outputs=4),
    make_graph_case(
        "arange by NonZero",
        "n = Shape(x) o = ConstantOfShape<value = int64[1] {1}>(n)"
        "i = NonZero(o) f = Cast<to = 1>(i) y = Add(x, f)",
        {"x": random_floats(5)},
        opset=9,
    ),
    make_graph_case(
        "shape arithmetic",
        "s = Shape(x) b = Gather(s, zero) u = Unsqueeze(b, first)"
        "t = Concat<axis = 0>(u, rest) r = Relu(x) y = Reshape(r, t)",
        {"x": random_floats(2, 3, 4)},
        zero=0,
        first=[0],
        rest=[-1],
    ),
    make_graph_case(
        "sequences",
        "s = SplitToSequence<axis = 1, keepdims = 0>(x) a = SequenceAt(s, last)"
        "t = SequenceErase(s) u = SequenceInsert(t, a, zero)"
        "y = ConcatFromSequence<axis = -1, new_axis = 1>(u) n = SequenceLength(u)",
        {"x": random_floats(2, 3)},
        "y, n",
        last=-1,
        zero=0,
    ),
    make_graph_case(
        "optionals",
        "o = Optional(x) has = OptionalHasElement(o) y = OptionalGetElement(o)",
        {"x": random_floats(3)},
        "y, has",
    ),
]
JOBS.append(
    make_graph_case(
        "int4",
        "v = DequantizeLinear<axis = 0, block_size = 2>(w, s) y = MatMul(x, v)",
        {"x": random_floats(2, 4)},
        opset=21,
        s=random_floats(2, 3),
    )
)
JOBS[-1].model.graph.initializer.append(INT4_WEIGHTS)


@pytest.fixture(scope="module")
def results():
    return run_together(JOBS)


@pytest.mark.parametrize("index", range(len(JOBS)), ids=[job.name for job in JOBS])
def test_result_matches_reference(results, index):
    assert_matches_onnx_runtime(JOBS[index], results[index])
