"""No handler ignores an attribute, an input or an output of its operator's schema."""

import ast
import inspect
from collections import defaultdict
from contextlib import suppress

import numpy as np
import onnx
import pytest
from frontend import test_microsoft, test_operators
from nbuild import NbuildError, onnx_backend
from nbuild.frontend.onnx.attributes import DEFAULT_ONLY, IMPLEMENTED, WITHOUT_EFFECT
from nbuild.frontend.onnx.importer import convert_model
from nbuild.frontend.onnx.limits import SUPPORTED_OPSETS
from nbuild.frontend.onnx.node import OnnxNode, decode_attribute
from nbuild.frontend.onnx.registry import HANDLERS
from nbuild.frontend.onnx.structure import get_operator_name
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from support import node_suite
from support.small_models import RuntimeInput, make_node_case, random_floats

ATTRIBUTE_TABLES = IMPLEMENTED, WITHOUT_EFFECT, DEFAULT_ONLY
ATTENTION_INPUTS = [RuntimeInput(random_floats(1, 2, 8)), random_floats(8, 24), random_floats(24)]
ROTARY_INPUTS = [
    RuntimeInput(random_floats(1, 2, 16)),
    [[0, 1]],
    random_floats(4, 4),
    random_floats(4, 4),
]
GQA_INPUTS = [*[RuntimeInput(random_floats(1, 2, 16))] * 3, None, None, np.int32([1]), np.int32(2)]
HEADS = {"num_heads": 2, "kv_num_heads": 2}


def collect_schema_attributes():
    """Map each operator with a handler to its attributes' defaults, over all supported opsets."""
    attributes = defaultdict(dict)
    for name in filter(onnx.defs.has, HANDLERS):
        for opset in (opset for opset in SUPPORTED_OPSETS if onnx.defs.has(name, opset)):
            schema = onnx.defs.get_schema(name, opset)
            attributes[name] |= {key: x.default_value for key, x in schema.attributes.items()}
    for schema in get_all_operator_schema():
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        if name in HANDLERS and not onnx.defs.has(name):
            attributes[name] |= {
                key: onnx.AttributeProto.FromString(attribute._default_value)
                for key, attribute in schema.attributes.items()
            }
    return attributes


def test_tables_partition_the_attributes_of_each_schema():
    schemas = collect_schema_attributes()
    assert (
        schemas.keys() == HANDLERS.keys() >= {name for table in ATTRIBUTE_TABLES for name in table}
    )
    declared = {
        operator: sorted(name for table in ATTRIBUTE_TABLES for name in table.get(operator, ()))
        for operator in HANDLERS
    }
    assert declared == {operator: sorted(names) for operator, names in schemas.items()}
    for operator, defaults in DEFAULT_ONLY.items():
        for name, default in defaults.items():
            if (attribute := schemas[operator][name]).type:
                assert default == decode_attribute(attribute), (operator, name)


def test_handlers_read_every_implemented_attribute(monkeypatch):
    unread = {operator: set(names) for operator, names in IMPLEMENTED.items()}

    def record_reads(method):
        def read_attribute(node, name, *default):
            unread.get(get_operator_name(node.scope.translation.node_stack[-1]), set()).discard(
                name
            )
            return method(node, name, *default)

        return read_attribute

    for method in ("get", "__getitem__"):
        monkeypatch.setattr(OnnxNode, method, record_reads(getattr(OnnxNode, method)))
    values = onnx.numpy_helper.from_array(np.float32([1]), "values")
    indices = onnx.numpy_helper.from_array(np.int64([0]))
    constants = {"value_float": 1.0, "value_floats": [1.0], "value_int": 1, "value_ints": [1]}
    constants["sparse_value"] = onnx.helper.make_sparse_tensor(values, indices, [2])
    jobs = [make_node_case("Constant", **{name: value}) for name, value in constants.items()]
    for name in (name for name in HANDLERS if name.startswith("Reduce")):
        jobs.append(make_node_case(name, RuntimeInput(random_floats(2, 3)), opset=11))
    jobs += [
        make_node_case(name, RuntimeInput(random_floats(1, 3)), axes=[0], opset=11)
        for name in ("Squeeze", "Unsqueeze")
    ]
    for name in ("RandomNormal", "RandomUniform"):
        jobs.append(make_node_case(name, shape=[2], dtype=1))
    for name in ("RandomNormalLike", "RandomUniformLike", "Multinomial"):
        dtype = 7 if name == "Multinomial" else 1
        jobs.append(make_node_case(name, RuntimeInput(random_floats(2, 3)), dtype=dtype))
    for job in (*jobs, *test_microsoft.JOBS, *test_operators.JOBS):
        convert_model(job.model)
    for case in node_suite.collect_tensor_cases():
        if any(unread.get(node.op_type) for node in case.model.graph.node):
            feed = onnx_backend.make_feed(case.model, case.data_sets[0][0])
            with suppress(NbuildError):
                onnx_backend.find_constant_inputs(case.model, feed)
    assert not {operator: names for operator, names in unread.items() if names}


def test_handlers_use_every_input():
    unused = set()
    for handler in {each.function for each in HANDLERS.values()}:
        tree = ast.parse(inspect.getsource(handler))
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        loaded = {node.id for node in names if isinstance(node.ctx, ast.Load)}
        _, *inputs = inspect.signature(handler).parameters
        unused |= {(handler.__name__, name) for name in inputs if name not in loaded}
    assert not unused


def make_microsoft_job(operator, *operands, **attributes):
    return make_node_case(f"com.microsoft.{operator}", *operands, **attributes)


REJECTED = {
    "'scale' = 2.0": make_microsoft_job("RotaryEmbedding", *ROTARY_INPUTS, scale=2.0),
    "rotate 16 features": make_microsoft_job("RotaryEmbedding", *ROTARY_INPUTS, num_heads=1),
    "'do_rotary' = 1": make_microsoft_job("Attention", *ATTENTION_INPUTS, num_heads=2, do_rotary=1),
    "'softcap' = 1.0": make_microsoft_job("Attention", *ATTENTION_INPUTS, num_heads=2, softcap=1.0),
    "'unknown' = 0": make_microsoft_job("Gelu", RuntimeInput(random_floats(3)), unknown=0),
    "'k_quant_type'": make_microsoft_job(
        "GroupQueryAttention", *GQA_INPUTS, **HEADS, k_quant_type="PER_TENSOR"
    ),
    "'sliding_window_cache'": make_microsoft_job(
        "GroupQueryAttention", *GQA_INPUTS, **HEADS, sliding_window_cache=1
    ),
    "requires cos_cache": make_microsoft_job(
        "GroupQueryAttention", *GQA_INPUTS, **HEADS, do_rotary=1
    ),
    "first 12 inputs": make_microsoft_job(
        "GroupQueryAttention", *GQA_INPUTS, *[None] * 7, random_floats(8), random_floats(8), **HEADS
    ),
    "first 3 outputs": make_microsoft_job("GroupQueryAttention", *GQA_INPUTS, **HEADS, outputs=4),
    "past_key and past_value": make_microsoft_job(
        "MultiHeadAttention",
        *GQA_INPUTS[:3],
        None,
        None,
        None,
        random_floats(1, 2, 3, 8),
        num_heads=2,
    ),
    "2 queries and 3 keys": make_microsoft_job(
        "MultiHeadAttention",
        GQA_INPUTS[0],
        *random_floats(2, 1, 3, 16),
        num_heads=2,
        unidirectional=1,
    ),
    "approximate must be.*got 'fast'": make_node_case(
        "Gelu", RuntimeInput(random_floats(3)), approximate="fast", opset=20
    ),
    "num_outputs must be 2.*got 3": make_node_case(
        "Split", RuntimeInput(random_floats(6)), num_outputs=3, outputs=2
    ),
    "hidden_size must be 2.*got 3": make_node_case(
        "RNN",
        RuntimeInput(random_floats(1, 1, 2)),
        random_floats(1, 2, 2),
        random_floats(1, 2, 2),
        hidden_size=3,
    ),
    "precision must be": make_node_case(
        "QuantizeLinear",
        RuntimeInput(random_floats(3)),
        0.1,
        precision=onnx.TensorProto.FLOAT16,
        opset=23,
    ),
}


@pytest.mark.parametrize("message", REJECTED)
def test_unimplemented_values_are_rejected(message):
    with pytest.raises(NbuildError, match=message):
        convert_model(REJECTED[message].model)


def test_explicit_defaults_are_accepted():
    job = make_microsoft_job("RotaryEmbedding", *ROTARY_INPUTS, scale=1.0, is_packed_batching=0)
    assert convert_model(job.model).outputs[0].shape == (1, 2, 16)
