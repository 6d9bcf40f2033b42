"""Compares random graphs with ONNX Runtime. `make random-graphs` runs this module."""

import argparse
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import onnx
from nbuild import passes
from nbuild.backends.base import Settings
from nbuild.errors import NbuildError
from nbuild.frontend.onnx.importer import convert_model
from nbuild.target import load_target

from support import graphs, harness
from support.c_tools import SANITIZER_FLAGS, build_with_cmake
from support.graphs.dynamic_graph import MAX_EXTENT, parse_dims
from support.interpreter import interpret
from support.model_cases import run_together

BATCH_SIZE = 25


def run_interpreter(graph, feeds):
    """Run only the passes, with the NumPy interpreter as the backend."""
    graph = passes.optimize(graph, Settings(load_target("aarch64")))
    return [dict(zip(graph.output_names, interpret(graph, feed), strict=True)) for feed in feeds]


def run_library(graph, feeds, target, backends, is_sanitized=False):
    """Run in one session, with a dirty arena and with guard pages around each buffer."""
    with tempfile.TemporaryDirectory() as directory:
        library = harness.Library(harness.lower_graph(graph, target, backends), directory)
        if is_sanitized:
            build_with_cmake(Path(directory, "src"), Path(directory, "asan"), flags=SANITIZER_FLAGS)
            Path(directory, "asan/libnet.a").replace(Path(directory, "lib/libnet.a"))
            library.link_flags = SANITIZER_FLAGS
        return library.run_all(feeds, ASAN_OPTIONS="detect_leaks=0")  # that needs ptrace


ENGINES = {
    "numpy": run_interpreter,
    **{
        f"{target}-{backends[0]}": partial(run_library, target=target, backends=backends)
        for target, backends in (
            ("aarch64", ("neon", "ref")),
            ("rpi4", ("neon", "ref")),
            ("rpi5", ("neon", "ref")),
            ("aarch64", ("ref",)),
            ("host", ("ref",)),
            ("host", ("opencl", "ref")),
        )
    },
}
SANITIZED_ENGINES = {
    f"{name}-asan": partial(ENGINES[name], is_sanitized=True)
    for name in ("rpi5-neon", "aarch64-ref")
}
# One engine for each batch in turn. NEON has the most kernels, so it gets the most graphs.
ENGINE_ROTATION = (
    *("rpi5-neon", "aarch64-neon", "host-ref", "rpi5-neon", "rpi4-neon"),
    *("aarch64-ref", "rpi5-neon", "aarch64-neon", "host-opencl", "rpi4-neon"),
)


def run_static_model(engine, model, feed):
    return (ENGINES | SANITIZED_ENGINES)[engine](convert_model(model), [feed])[0]


def run_dynamic_model(engine, model, feed):
    """Each value of `feed` and of the result is a list of arrays, for successive runs."""
    feeds = [dict(zip(feed, arrays, strict=True)) for arrays in zip(*feed.values(), strict=True)]
    results = (ENGINES | SANITIZED_ENGINES)[engine](_convert_dynamic_model(model), feeds)
    return {name: [result[name] for result in results] for name in results[0]}


def _convert_dynamic_model(model):
    return convert_model(model, dims=parse_dims(model), max_extent=MAX_EXTENT)


def list_mismatches(seeds, engine):
    """Return a message for each graph that fails on `engine`, about its first wrong output."""
    cases, expected = zip(*map(graphs.generate_graph, seeds), strict=True)
    results = run_together(cases, partial(run_static_model, engine))
    messages = map(_describe_failure, expected, results)
    return [
        f"{x.name} on {engine}: {text}" for x, text in zip(cases, messages, strict=True) if text
    ]


def check_dynamic_graphs(seeds, engine):
    """Return messages about the graphs that fail on `engine`, and about those that are refused."""
    accepted, failures, refusals = [], [], []
    for case, expected in _generate_in_child_process(seeds, failures):
        try:
            _convert_dynamic_model(case.model)
            accepted.append((case, expected))
        except NbuildError as error:
            refusals.append(f"{case.name} is refused: {error}")
        except Exception as error:
            failures.append(f"{case.name} on import: {error!r:.600}")
    cases = [case for case, _ in accepted]
    results = run_together(cases, partial(run_dynamic_model, engine)) if cases else []
    for (case, expected), outputs in zip(accepted, results, strict=True):
        if not isinstance(outputs, Exception):
            expected, outputs = (
                [x for runs in lists for x in runs] for lists in (expected, outputs)
            )
        if text := _describe_failure(expected, outputs):
            failures.append(f"{case.name} on {engine}: {text}")
    return failures, refusals


def _generate_in_child_process(seeds, failures):
    """Return the graphs. ONNX Runtime crashes on some empty tensors, which adds to `failures`."""
    generated, pending = [], list(seeds)
    while pending:
        with ProcessPoolExecutor(1) as pool:
            try:
                for graph in pool.map(graphs.generate_dynamic_graph, list(pending)):
                    generated.append(graph)
                    pending.pop(0)
            except BrokenProcessPool:
                failures.append(f"seed {pending.pop(0)}: ONNX Runtime crashes on one of its nodes")
    return generated


def _describe_failure(expected, outputs):
    if isinstance(outputs, Exception):
        return f"{outputs!r:.600}"
    for tensor, actual in zip(expected, outputs, strict=True):
        if mismatch := tensor.describe_mismatch(actual):
            return f"{tensor.name} {list(tensor.shape)} is {mismatch}"
    return None


def _parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--dynamic", action="store_true", help="run each graph at several sizes")
    engines = ENGINES | SANITIZED_ENGINES
    parser.add_argument("--engines", nargs="+", choices=engines, default=ENGINE_ROTATION)
    parser.add_argument("--save", metavar="FILE", help="write the first graph as an ONNX file")
    return parser.parse_args()


def main():
    args, start_time = _parse_arguments(), time.monotonic()
    if args.save:
        generate = graphs.generate_dynamic_graph if args.dynamic else graphs.generate_graph
        onnx.save(generate(args.first)[0].model, args.save)
    seeds = range(args.first, args.first + args.count)
    counts_by_engine, refusal_causes, failure_count = Counter(), Counter(), 0
    for batch_index, start in enumerate(range(0, len(seeds), BATCH_SIZE)):
        engine, batch = args.engines[batch_index % len(args.engines)], seeds[start:][:BATCH_SIZE]
        failures, refusals = (
            check_dynamic_graphs(batch, engine)
            if args.dynamic
            else (list_mismatches(batch, engine), [])
        )
        counts_by_engine[engine] += len(batch) - len(refusals)
        failure_count += len(failures)
        refusal_causes.update(re.sub(r".*?refused: |'.*?'|\d+", "", x)[:120] for x in refusals)
        seconds = time.monotonic() - start_time
        progress = f"{start + len(batch)} of {len(seeds)} graphs, {seconds:.0f} s"
        print(*failures, *refusals, progress, sep="\n", flush=True)
    for cause, count in refusal_causes.most_common():
        print(f"{count} refused: {cause}")
    refusal_count = refusal_causes.total()
    print(
        f"{len(seeds) - failure_count - refusal_count} of {len(seeds)} graphs agree, "
        f"{failure_count} differ and {refusal_count} are refused; "
        f"compared: {dict(counts_by_engine)}"
    )
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main())
