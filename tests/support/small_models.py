"""Helpers that write small ONNX models, and compare results with ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support.batch import describe_mismatch
from support.model_cases import ModelCase, compute_expected_outputs, make_value_info

_rng = np.random.default_rng(0)


def seed_generator(seed):
    """Make the arrays that follow independent of those that other tests have drawn."""
    _rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def random_floats(*shape):
    return np.asarray(_rng.standard_normal(shape), np.float32)


def random_integers(low, high, *shape, dtype=np.int64):
    return np.asarray(_rng.integers(low, high, shape), dtype)


def _to_array(values):
    """Convert to an array, with float32 for Python floats."""
    result = np.asarray(values)
    is_python = not isinstance(values, np.ndarray | np.generic)
    return result.astype(np.float32) if is_python and result.dtype == np.float64 else result


@dataclass
class RuntimeInput:
    """Marks an operand as a graph input. Other operands become initializers."""

    values: object


def _make_model(graph, opset, constants):
    graph.initializer.extend(numpy_helper.from_array(_to_array(x), k) for k, x in constants.items())
    domains = {"": opset, "com.microsoft": 1, "local": 1}
    opsets = [helper.make_opsetid(*item) for item in domains.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def make_model_from_text(text, opset=18, **constants):
    """Return a model from a graph in ONNX's text format."""
    return _make_model(onnx.parser.parse_graph(text), opset, constants)


def make_graph_case(name, body, feed, outputs="y", opset=18, **constants):
    """Return a test case from nodes in ONNX's text format."""
    model = make_model_from_text(f"g () => ({outputs}) {{ {body} }}", opset, **constants)
    feed = {key: _to_array(x) for key, x in feed.items()}
    model.graph.input.extend(make_value_info(*item) for item in feed.items())
    return ModelCase(name, model, feed)


def make_node_case(operator, *operands, outputs=1, opset=18, **attributes):
    """Return a test case with one node. `outputs` is a count, or a flag for each output."""
    domain, _, op_type = operator.rpartition(".")
    operands_by_name = {f"x{index}": x for index, x in enumerate(operands)}
    feed = {
        name: _to_array(x.values)
        for name, x in operands_by_name.items()
        if isinstance(x, RuntimeInput)
    }
    constants = {
        name: x for name, x in operands_by_name.items() if x is not None and name not in feed
    }
    flags = [True] * outputs if isinstance(outputs, int) else outputs
    output_names = [f"y{index}" * used for index, used in enumerate(flags)]
    input_names = [name * (x is not None) for name, x in operands_by_name.items()]
    graph = helper.make_graph(
        [helper.make_node(op_type, input_names, output_names, domain=domain, **attributes)],
        "single",
        [make_value_info(*item) for item in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in output_names if name],
    )
    return ModelCase(op_type, _make_model(graph, opset, constants), feed)


def assert_matches_onnx_runtime(case, outputs, tolerance=2e-5):
    """`tolerance` is relative to the largest magnitude; for integers, it is rounded down."""
    if isinstance(outputs, Exception):
        raise outputs
    for index, (x, expected) in enumerate(
        zip(outputs, compute_expected_outputs(case.model, case.feed), strict=True)
    ):
        mismatch = describe_mismatch(x, expected, tolerance)
        assert not mismatch, f"output {index}: {mismatch}"
