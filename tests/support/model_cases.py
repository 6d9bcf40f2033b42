"""Runs many ONNX models in one build, each as a function of one model."""

import tempfile
from dataclasses import dataclass, field

import nbuild
import onnx
from nbuild.frontend.onnx.importer import convert_model
from nbuild.verification.onnx_reference.session import OnnxSession
from onnx import helper, numpy_helper

from support import harness


@dataclass
class ModelCase:
    name: str
    model: onnx.ModelProto
    feed: dict  # with dynamic axes, each value is a list of arrays for successive runs
    constants: dict = field(default_factory=dict)  # the inputs that are constants of the build


def make_value_info(name, array):
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element_type, array.shape)


def compute_expected_outputs(model, feed):
    return list(OnnxSession(model).run(feed).values())


def merge_cases(cases):
    """Return one model and its feed. Output `j` of case `i` is named `i.j`."""
    graph, functions, feed = helper.make_graph([], "together", [], []), [], {}
    for index, case in enumerate(cases):
        case_graph = case.model.graph
        constants = [
            *case_graph.initializer,
            *(numpy_helper.from_array(x, k) for k, x in case.constants.items()),
        ]
        nodes = [helper.make_node("Constant", [], [x.name], value=x) for x in constants]
        input_names = [name for name in case.feed if name not in case.constants]
        output_names = [value.name for value in case_graph.output]
        body = [*nodes, *case_graph.node]
        functions += case.model.functions
        functions.append(
            helper.make_function(
                "job", str(index), input_names, output_names, body, case.model.opset_import
            )
        )
        inputs = {f"{index}:{name}": case.feed[name] for name in input_names}
        outputs = [f"{index}.{k}" for k in range(len(output_names))]
        graph.node.append(helper.make_node(str(index), inputs, outputs, domain="job"))
        declared = {f"{index}:{value.name}": value.type for value in case_graph.input}
        graph.input.extend(
            helper.make_value_info(name, declared[name])
            if isinstance(x, list)
            else make_value_info(name, x)
            for name, x in inputs.items()
        )
        graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        feed |= inputs
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("job", 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions), feed


def run_as_bundle(model, feed, **options):
    """Build and run through the public API."""
    return nbuild.build(model, selftest=False, **options).run(feed)


def run_with_guard_pages(model, feed, target, backends):
    """Run with guard pages around each buffer, with one thread and with several."""
    with tempfile.TemporaryDirectory() as directory:
        program = harness.lower_graph(convert_model(model), target, backends)
        return harness.Library(program, directory).run(feed)


def run_together(cases, run=run_as_bundle):
    """Return the outputs of each case, or its exception. A failing batch is bisected."""
    try:
        results = run(*merge_cases(cases))
    except Exception as error:
        if len(cases) == 1:
            return [error]
        halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        half_results = [result for half in halves for result in run_together(half, run)]
        # If only the whole batch fails, every case reports the error.
        return (
            half_results
            if any(isinstance(result, Exception) for result in half_results)
            else [error] * len(cases)
        )
    return [
        [results[f"{index}.{k}"] for k in range(len(case.model.graph.output))]
        for index, case in enumerate(cases)
    ]
