"""Fuzzes the frontend with mutated ONNX files, for `make fuzz-onnx`.

Within the time and memory limits, each file must be lowered, or rejected with a short error.
"""

import argparse
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from nbuild import NbuildError, onnx_backend
from nbuild.frontend.base import import_model
from nbuild.frontend.onnx.registry import HANDLERS
from nbuild.frontend.onnx.structure import walk_nodes
from onnx import AttributeProto, helper, numpy_helper

from support import graphs, harness, node_suite

TIMEOUT_SECONDS, MAX_MEMORY_BYTES = 10, 4 << 30
_INTEGERS = (0, 1, -1, 2, 3, -2, 5, 7, 16, 255, 1000, 65536, 10**6)
_INTEGERS += (2**31 - 1, -(2**31), 2**63 - 1, -(2**63))
_FLOATS = (0.0, -1.0, 0.5, 1e-30, 1e6, 1e38, float("inf"), float("nan"))


def collect_seed_models():
    """Return random graphs, and node tests of each operator with their constant inputs stored."""
    by_operator = defaultdict(list)
    for case in node_suite.collect_tensor_cases():
        if len(case.model.graph.node) < 20:
            by_operator[case.model.graph.node[-1].op_type].append(case)
    models = [graphs.generate_graph(seed)[0].model for seed in range(60)]
    for case in (case for cases in by_operator.values() for case in cases[:: len(cases) // 3 + 1]):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        feed = onnx_backend.make_feed(model, case.data_sets[0][0])
        try:
            constants = onnx_backend.find_constant_inputs(model, feed)
        except NbuildError:
            constants = {}
        model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in constants.items())
        models.append(model)
    return models


def _change_attribute(rng, model, node):
    attribute = rng.choice(node.attribute)
    if attribute.type == AttributeProto.INTS and attribute.ints:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(_INTEGERS)
    attribute.i, attribute.f = rng.choice(_INTEGERS), rng.choice(_FLOATS)
    attribute.s = attribute.s[: rng.randrange(len(attribute.s) + 1)] + rng.choice(
        (b"", b"\xff", b"a")
    )
    if rng.random() < 0.2:
        del attribute.ints[-1:]
    if rng.random() < 0.1:
        attribute.type = rng.randrange(1, 15)


def _add_attribute(rng, model, node):
    names = (
        sorted(onnx.defs.get_schema(node.op_type).attributes) if onnx.defs.has(node.op_type) else []
    )
    number = rng.choice(_INTEGERS)
    value = rng.choice((number, number, [number] * rng.randint(1, 4), rng.choice(_FLOATS)))
    node.attribute.append(helper.make_attribute(rng.choice(names or ["axis"]), value))


def _drop_attribute(rng, model, node):
    del node.attribute[rng.randrange(len(node.attribute))]


def _change_edge(rng, model, node):
    names = [name for each in model.graph.node for name in (*each.input, *each.output)]
    edges = rng.choice((node.input, node.input, node.output))
    index = rng.randrange(len(edges) + 1)
    edges[index : index + rng.randint(0, 1)] = [rng.choice(("", *names))] * rng.randint(0, 1)


def _change_operator(rng, model, node):
    node.domain, _, node.op_type = rng.choice(sorted(HANDLERS)).rpartition(".")
    if not node.domain:
        del node.attribute[:]


def _change_opset(rng, model, node):
    model.opset_import[0].version = rng.randrange(32)


def _change_input(rng, model, node):
    declared = rng.choice(model.graph.input).type.tensor_type
    match rng.randrange(6):
        case 0:
            declared.elem_type = rng.randrange(30)
        case 1:
            declared.shape.dim.add(dim_value=rng.randrange(4))
        case 2:
            del declared.shape.dim[rng.randrange(4) :]
        case _:
            rng.choice(declared.shape.dim).dim_value = rng.choice(_INTEGERS)


def _make_input_constant(rng, model, node):
    value = rng.choice(model.graph.input)
    declared = value.type.tensor_type
    shape = [min(max(dim.dim_value, 0), 40) for dim in declared.shape.dim[:4]]
    ones = np.ones(shape, helper.tensor_dtype_to_np_dtype(declared.elem_type))
    model.graph.initializer.append(numpy_helper.from_array(ones, value.name))


def _change_constant(rng, model, node):
    tensor = rng.choice(model.graph.initializer)
    values = numpy_helper.to_array(tensor).copy()
    if rng.random() < 0.3:
        values = rng.choice((values.ravel(), values[None], values.ravel()[:-1], values.ravel()[:0]))
    else:
        new = np.array(rng.choice(_INTEGERS if values.dtype.kind == "i" else _FLOATS))
        values.flat[rng.randrange(values.size)] = new.astype(values.dtype)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    if rng.random() < 0.1:
        tensor.dims.append(rng.choice(_INTEGERS))
    if rng.random() < 0.1:
        tensor.data_type = rng.randrange(30)


_MUTATIONS = (
    *(_change_attribute, _change_input, _change_constant) * 2,
    *(
        _add_attribute,
        _drop_attribute,
        _change_edge,
        _change_operator,
        _change_opset,
        _make_input_constant,
    ),
)


def mutate_model(original, rng):
    """Return a serialized model with structural mutations or, less often, corrupted bytes."""
    content = bytearray(original.SerializeToString())
    if rng.random() < 0.2:
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(min(len(content), rng.choice((2000, 10**9))))
            content[index : index + rng.choice((1, 1, 1, 0, 9))] = rng.randbytes(1)
        return bytes(content[: rng.choice((None,) * 9 + (index,))])
    model, remaining = onnx.ModelProto.FromString(bytes(content)), rng.choice((1, 1, 2, 3))
    while remaining:
        try:
            with np.errstate(all="ignore"):
                rng.choice(_MUTATIONS)(rng, model, rng.choice(list(walk_nodes(model.graph.node))))
            remaining -= 1
        except (IndexError, ValueError, KeyError, TypeError, NotImplementedError):
            pass  # this mutation does not apply to the model
    return model.SerializeToString()


def try_lowering(path, backends):
    """Return "lowered", "rejected", or a description of the failure."""
    signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            harness.lower_graph(import_model(path).graph, "rpi5", backends)
        return "lowered"
    except NbuildError as error:
        return "rejected" if len(str(error)) <= 800 else f"message too long: {error!s:.200}"
    except Exception as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if "nbuild" in x.filename]
        locations = (f"{Path(x.filename).name}:{x.lineno}" for x in frames[:-4:-1])
        return f"{error!r:.120} index {' < '.join(locations)}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


class FuzzTimeoutError(Exception):
    pass


def _raise_timeout(signal_number, frame):
    raise FuzzTimeoutError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--failure-directory", type=Path, help="a directory for the failing files")
    parser.add_argument("--backends", nargs="+", default=("neon", "ref"))
    args = parser.parse_args()
    models, counts = collect_seed_models(), Counter()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _raise_timeout)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "mutant.onnx")
        for seed in range(args.first_seed, args.first_seed + args.count):
            rng = random.Random(seed)
            path.write_bytes(mutate_model(rng.choice(models), rng))
            if (result := try_lowering(path, args.backends)) not in ("lowered", "rejected"):
                print(f"seed {seed}: {result}", flush=True)
                result = "failed"
                if args.failure_directory:
                    (args.failure_directory / f"{seed}.onnx").write_bytes(path.read_bytes())
            counts[result] += 1
    print(", ".join(f"{counts[x]} {x}" for x in ("lowered", "rejected", "failed")))
    return bool(counts["failed"]) or counts["lowered"] < args.count // 10


if __name__ == "__main__":
    sys.exit(main())
