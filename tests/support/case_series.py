"""ONNX models that run on a series of feeds in one session, whose shapes give the bounds."""

import tempfile

import numpy as np
from nbuild.frontend.onnx.importer import convert_model
from nbuild.ir.verifier import verify_graph

from support import harness
from support.interpreter import Interpreter
from support.model_cases import merge_cases
from support.small_models import make_graph_case


def make_series(name, body, feeds, outputs="y", **options):
    """A `ModelCase` for each feed."""
    return [make_graph_case(name, body, feed, outputs, **options) for feed in feeds]


def convert_series(model, feeds, **options):
    shapes = {}
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
        axes = zip(*(np.shape(feed[value.name]) for feed in feeds), strict=True)
        shapes[value.name] = tuple(x[0] if len(set(x)) == 1 else (min(x), max(x)) for x in axes)
    graph = convert_model(model, shapes, **options)
    verify_graph(graph)
    return graph


def run_series(all_series, engine, seed=0, **options):
    """The outputs of each case of each series, which have one length, from one model.

    `engine` is "interpreter", or a target for its default backends.
    """
    models, feeds = zip(*map(merge_cases, zip(*all_series, strict=True)), strict=True)
    graph = convert_series(models[0], feeds, **options)
    if engine == "interpreter":
        session = Interpreter(seed)
        runs = [dict(zip(graph.output_names, session.run(graph, x), strict=True)) for x in feeds]
    else:
        with tempfile.TemporaryDirectory() as directory:
            program = harness.lower_graph(graph, engine, ["ref" if engine == "host" else "neon"])
            runs = harness.Library(program, directory).run_all(feeds, seed)
    return [
        [[run[f"{index}.{k}"] for k in range(len(case.model.graph.output))] for run in runs]
        for index, (case, *_) in enumerate(all_series)
    ]
