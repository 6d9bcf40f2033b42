"""Imports, optimizes and lowers one model, with the samples and value ranges that this needs."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property

from nbuild import lowering, passes
from nbuild.backends.base import Settings
from nbuild.backends.registry import get_registry
from nbuild.backends.stage import Stage
from nbuild.bundle import report
from nbuild.bundle.interface import ModelInterface
from nbuild.driver.model_import import import_request
from nbuild.driver.request import BuildRequest, SampleSource, load_samples
from nbuild.driver.sampling import Sampler, Samples
from nbuild.driver.tensor_specs import make_input_specs, make_output_specs
from nbuild.errors import NbuildError
from nbuild.ir.dtypes import BF16, F16, FLOATS
from nbuild.ir.graph import Graph
from nbuild.ir.instrumentation import dump_ir
from nbuild.ir.ops import Map
from nbuild.lowering.program import Program
from nbuild.passes.preprocessing import insert_pixel_conversion
from nbuild.verification.tolerance import Arithmetic


class Compilation:
    """The imported graph of a request, with the inputs and outputs that its bundle will have."""

    def __init__(self, request: BuildRequest) -> None:
        imported, request = import_request(request)
        self.request, options = request, request.options
        self.external_data_files = imported.external_data_files
        self._operator_counts = imported.operator_counts

        graph = imported.graph
        self._model_input_tensors, self._model_inputs = graph.inputs, make_input_specs(graph)
        self.outputs = [spec for spec in make_output_specs(graph) if spec.name not in options.state]
        self.interface = ModelInterface(options, self._model_inputs, request.constants)
        if preprocessing := self.interface.preprocessing:
            graph = insert_pixel_conversion(
                graph,
                preprocessing.spec.name,
                preprocessing.axes,
                preprocessing.reverses_channels,
                preprocessing.compute_scale_and_bias(),
                preprocessing.spec.quantization,
            )
        self.graph = graph

        state_names = [spec.name for spec in self.interface.state_inputs]
        inputs = [spec for spec in make_input_specs(graph) if spec.name not in state_names]
        ignored_names = [*imported.unused_inputs, *state_names]
        self.input_schema = self.interface.make_input_schema(inputs, ignored_names)
        self._max_shapes = imported.max_shapes

    @cached_property
    def sampler(self) -> Sampler:
        request = self.request
        return Sampler(
            request,
            self.graph,
            self.interface,
            self.outputs,
            self._max_shapes,
            user_samples=self._read_samples(request.sample),
            user_selftest_input=next(iter(self._read_samples(request.selftest_input)), None),
        )

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return _classify_arithmetic(self.graph, self.request.options.precision)

    def lower(self) -> Program:
        target, options = self.request.target, self.request.options
        backends = options.backends or target.backends
        if options.precision == "fp16" and not any(
            get_registry().get(backend).has_fp16(target) for backend in backends
        ):
            raise NbuildError(
                f"the target {target.name!r} has no fp16 arithmetic. "
                "Omit --precision fp16, or choose a target that has it, such as rpi5."
            )
        ranges = self.sampler.measure_ranges() if options.precision == "fp16" else {}
        settings = Settings(target, options.threads or target.cores, options.precision, ranges)
        pins = tuple(options.place.items())
        with dump_ir(sys.stdout) if self.request.dump_ir else nullcontext():
            graph = passes.optimize(self.graph, settings)
            return lowering.lower(
                graph, settings, backends, pins, self.request.allow_unmatched_pins, options.state
            )

    def describe_program(self, program: Program, symbols: Mapping[Stage, str]) -> report.Json:
        """Return the keys of report.json that need no C compiler."""
        return {
            "operators": self._operator_counts,
            "arithmetic": self.arithmetic,
            "samples": "seeded" if self.request.sample is None else "given",
            "selftest_input": "seeded" if self.request.selftest_input is None else "given",
            "onnx_inputs": list(map(report.describe_tensor, self._model_input_tensors)),
            "input_codes": {
                spec.name: spec.quantization for spec in self._model_inputs if spec.quantization
            },
            "unused_inputs": self.input_schema.ignored_names,
            "has_data_dependent_shapes": any(op.defined_symbols for op in self.graph.walk_ops()),
            **report.describe_program(program, symbols),
        }

    def _read_samples(self, source: SampleSource | None) -> Samples:
        normalization = self.request.options.input_normalization
        return tuple(load_samples(source, self.input_schema, normalization))


def _classify_arithmetic(graph: Graph, precision: str) -> Arithmetic:
    """Return the least precise arithmetic in `graph`, which selects the tolerances."""
    ops = list(graph.walk_ops())
    nodes = (node for op in ops if isinstance(op, Map) for node in op.expr.list_nodes())
    if any(node.op == "quantize" for node in nodes):
        return "int8"
    dtypes = {view.dtype for op in ops for view in (*op.inputs, *op.outputs)}
    if dtypes.isdisjoint(FLOATS):
        return "exact"
    output_dtypes = {view.dtype for op in ops for view in op.outputs}
    return "fp16" if precision == "fp16" or output_dtypes & {F16, BF16} else "fp32"
