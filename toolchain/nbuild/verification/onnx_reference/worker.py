"""The process behind `OnnxRuntime`: it serves pickled method calls from standard input."""

import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from itertools import compress

import numpy as np
import onnx
from onnx import inliner

from nbuild.data.arrays import NamedArrays
from nbuild.frontend.onnx.reader import parse_model, read_model
from nbuild.frontend.onnx.structure import get_node_name
from nbuild.verification.onnx_reference.editing import (
    cut_graph,
    detach_tensors,
    expose_intermediates,
)
from nbuild.verification.onnx_reference.extent_guards import GUARD_PREFIX, insert_extent_guards
from nbuild.verification.onnx_reference.perturbation import (
    DYNAMIC_SCALE_SHIFT,
    FP16_NOISE,
    FP32_NOISE,
    DataflowAnalysis,
    NoiseLevels,
    inject_noise,
    shift_scales,
)
from nbuild.verification.onnx_reference.random_draws import RandomDraws, has_random_nodes
from nbuild.verification.onnx_reference.session import OnnxSession
from nbuild.verification.reference_runtime import (
    ExtentExceededError,
    ReferenceModel,
    ReferenceOutput,
    ReferenceRuntimeError,
)
from nbuild.verification.tolerance import has_extreme_scale

_ANTITHETIC_PAIR_COUNT, _SCALE_RUN_COUNT = 4, 3


class OnnxWorker:
    """Implements the methods of `ReferenceRuntime` that run the model."""

    def __init__(self, model: ReferenceModel) -> None:
        self._model, self._draws = model, RandomDraws()
        self._computed_names: dict[str, str] = {}  # of the pinned tensors, in the edited graph
        self._cached_model: onnx.ModelProto | None = None

    def list_decision_inputs(self) -> list[str]:
        model = self._read_model()
        # Inlining has added tensors that the file does not name.
        declared = {x for node in parse_model(self._model.path).graph.node for x in node.output}
        names = DataflowAnalysis(model).list_decision_inputs(model.graph)
        return [name for name in names if name in declared]

    def run(self, feeds: list[NamedArrays], first_run: int = 0) -> list[NamedArrays]:
        return [result for _, result in self._run_frames(self._session, feeds, first_run)]

    def measure_ranges(self, feeds: list[NamedArrays]) -> dict[str, float]:
        session, producer_names = self._exposed_session
        ranges: dict[str, float] = {}
        for feed, result in self._run_frames(session, feeds):
            for name, value in (feed | result).items():
                if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                    abs_max = np.abs(value).max(initial=0, where=np.isfinite(value))
                    producer = producer_names.get(name, name)
                    ranges[producer] = max(ranges.get(producer, 0), float(abs_max))
        return ranges

    def compute_references(
        self, feeds: list[NamedArrays], is_fp16: bool, is_seeded: Sequence[bool]
    ) -> list[dict[str, ReferenceOutput]]:
        results = self.run(feeds)
        dataflow = DataflowAnalysis(self._read_model(), {x.name for x in self._model.pinned})
        graph_names = {name: self._computed_names.get(name, name) for name in results[0]}
        kinds = {name: dataflow.get_kind(graph_name) for name, graph_name in graph_names.items()}
        # Generated floats beyond 1 may be far above the model's range, and ill-conditioned there.
        arrays = (x for feed in compress(feeds, is_seeded) for x in feed.values())
        is_amplified = any(np.abs(x).max(initial=0) > 1 for x in arrays if x.dtype.kind == "f")
        perturbs_fp32 = is_amplified or set(kinds.values()) != {"continuous"}
        noise_only_tightens = not (is_fp16 or perturbs_fp32 or dataflow.has_quantization)
        if noise_only_tightens:
            perturbs_fp32 = any(has_extreme_scale(x) for row in results for x in row.values())
        levels = NoiseLevels(FP16_NOISE if is_fp16 else FP32_NOISE if perturbs_fp32 else 0)
        noise_runs, scale_runs = [], []
        if levels.float32 or dataflow.has_quantization:
            noise_runs = self._collect_runs(self._open_noise_sessions(dataflow, levels), feeds)
        if dataflow.has_quantization and not all(is_seeded):
            scale_runs = self._collect_runs(self._open_scale_sessions(dataflow), feeds)

        def make_reference(index: int, name: str) -> ReferenceOutput:
            expected = results[index][name]
            noise_values, scale_values = (
                [run[index][name] for run in runs]
                for runs in (noise_runs, [] if is_seeded[index] else scale_runs)
            )
            return ReferenceOutput(
                expected,
                kinds[name],
                [x for x in noise_values if x.shape == expected.shape],
                [x for x in scale_values if x.shape == expected.shape],
                is_quantized=dataflow.has_quantization,
                noise_only_tightens=noise_only_tightens,
                has_absolute_error=graph_names[name] in dataflow.absolute_error_names,
                other_outcomes=[
                    x for x in (*scale_values, *noise_values) if x.shape != expected.shape
                ],
            )

        return [{name: make_reference(i, name) for name in kinds} for i in range(len(results))]

    def _collect_runs(
        self, sessions: Iterator[OnnxSession], feeds: list[NamedArrays]
    ) -> list[list[NamedArrays]]:
        """Stop at an error, as when noise invalidates an index: fewer runs give tighter limits."""
        runs = []
        with suppress(Exception):
            for session in sessions:
                runs.append([result for _, result in self._run_frames(session, feeds)])
        return runs

    def _open_noise_sessions(
        self, dataflow: DataflowAnalysis, levels: NoiseLevels
    ) -> Iterator[OnnxSession]:
        for is_inverse in (False, True):
            model = self._read_model()
            inject_noise(model, dataflow, levels, is_inverse)
            yield from [OnnxSession(model)] * _ANTITHETIC_PAIR_COUNT  # each run draws new noise

    def _open_scale_sessions(self, dataflow: DataflowAnalysis) -> Iterator[OnnxSession]:
        shifted, random = self._read_model(), np.random.default_rng(0)
        for seed in range(1, _SCALE_RUN_COUNT + 1):
            shift_scales(shifted, random)
            model = deepcopy(shifted)
            inject_noise(model, dataflow, DYNAMIC_SCALE_SHIFT, first_seed=seed)
            yield OnnxSession(model)

    @cached_property
    def _session(self) -> OnnxSession:
        path = self._model.path
        if self._model == ReferenceModel(path, state=self._model.state):
            with suppress(Exception):  # the unedited file costs the least time and memory
                if not has_random_nodes(parse_model(path)):
                    return OnnxSession(path)
        return OnnxSession(self._read_model())

    @cached_property
    def _exposed_session(self) -> tuple[OnnxSession, dict[str, str]]:
        """A session that returns every tensor, and the name of each tensor's node."""
        model = self._edit_model()
        expose_intermediates(model)
        names = {name: get_node_name(node) for node in model.graph.node for name in node.output}
        return OnnxSession(model), names

    def _read_model(self) -> onnx.ModelProto:
        """Return a new copy of the edited model, with its functions inlined."""
        if self._cached_model:
            return deepcopy(self._cached_model)
        model = self._edit_model()
        model = inliner.inline_local_functions(model) if model.functions else model
        if self._model.max_shapes:  # these edits take seconds in a large graph
            self._cached_model = deepcopy(model)
        return model

    def _edit_model(self) -> onnx.ModelProto:
        options, model = self._model, read_model(self._model.path)
        self._draws.replace_nodes(model)
        detach_tensors(model, options.inputs)
        self._computed_names = detach_tensors(model, options.pinned)
        outputs = options.outputs or [value.name for value in model.graph.output]
        outputs = [self._computed_names.get(name, name) for name in outputs]
        cut_graph(model, outputs if options.outputs or options.inputs else ())
        if options.max_shapes:
            insert_extent_guards(model, options.max_shapes)
        return model

    def _run_frames(
        self, session: OnnxSession, feeds: list[NamedArrays], first_run: int = 0
    ) -> Iterator[tuple[NamedArrays, NamedArrays]]:
        """Yield each feed, with the state from the previous frame, and its result."""
        state: NamedArrays = {}
        names = {computed: name for name, computed in self._computed_names.items()}
        for run_index, frame in enumerate(feeds, first_run):
            feed = frame | state
            outputs = self._draws.run(session.run, feed, run_index)
            yield feed, (result := {names.get(name, name): x for name, x in outputs.items()})
            pairs = self._model.state.items()
            state = {target: (feed | result)[source] for source, target in pairs}


def _convert_error(error: Exception, model: ReferenceModel) -> ReferenceRuntimeError:
    text = " ".join(str(error).replace(str(model.path), "the model").split())
    for name, shape in model.max_shapes.items():
        if f"'{GUARD_PREFIX}{name}'" in text:
            return ExtentExceededError(
                f"In ONNX Runtime, {name!r:.120} exceeds its upper bounds, {list(shape)}. "
                "Raise --max-extent."
            )
    return ReferenceRuntimeError(
        f"ONNX Runtime cannot run this model: {text or type(error).__name__:.300}"
    )


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # ONNX Runtime prints notices
    model = pickle.load(sys.stdin.buffer)
    worker = OnnxWorker(model)
    while True:  # until the parent kills this process, or exits and so causes an EOFError
        method, arguments = pickle.load(sys.stdin.buffer)
        reply: tuple[ReferenceRuntimeError | None, object]
        try:
            reply = None, getattr(worker, method)(*arguments)
        except Exception as error:  # ONNX Runtime's errors share no narrower class
            reply = _convert_error(error, model), None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
