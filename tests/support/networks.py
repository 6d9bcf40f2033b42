"""Small ONNX models for the tests of the driver, the runtime and the tools."""

import numpy as np
import onnx

HEADER = '<ir_version: 9, opset_import: ["" : 20]>'


def parse_network(text, seed=0, **weights):
    """Parse ONNX's text syntax, and add random weights of the shapes in `weights`."""
    model, generator = onnx.parser.parse_model(HEADER + text), np.random.default_rng(seed)
    for name, shape in weights.items():
        values = generator.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f4"), name))
    return model


def make_conv_network(seed=0):
    """Its convolutions are large enough to be split over threads."""
    return parse_network(
        """
        net (float[1, 3, 33, 31] x) => (float[1, 10] y) {
            [stem] a = Conv <pads = [1, 1, 1, 1]> (x, first)
            b = Relu (a)
            [depthwise] c = Conv <pads = [1, 1, 1, 1], group = 24> (b, second)
            d = Sigmoid (c)
            e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
            [pointwise] f = Conv (e, third)
            g = GlobalAveragePool (f)
            h = Flatten (g)
            i = Gemm <transB = 1> (h, last)
            y = Softmax (i)
        }""",
        seed,
        first=(24, 3, 3, 3),
        second=(24, 1, 3, 3),
        third=(37, 24, 1, 1),
        last=(10, 37),
    )


def make_loop_network():
    """Its iteration count is an input."""
    return parse_network(
        """
        net (float[1, 16] x, int64 trips) => (float[1, 16] y) {
            y = Loop (trips, , x) <body = step (int64 i, bool go, float[1, 16] h)
                                           => (bool again, float[1, 16] next) {
                again = Identity (go)
                [product] p = MatMul (h, w)
                next = Tanh (p)
            }>
        }""",
        w=(16, 16),
    )


def make_gather_network():
    """It has several types, a scalar, and an index that can be out of range."""
    return parse_network(
        """
        net (int64[3] rows, float scale) => (float[3, 5] y, bool[3, 5] positive, int64 most) {
            [pick] picked = Gather (table, rows)
            y = Mul (picked, scale)
            positive = Greater (y, scale)
            most = ReduceMax <keepdims = 0> (rows)
        }""",
        table=(7, 5),
    )
