"""Every family of layers on every backend.

pytest tests/layers -k neon-rpi5-depthwise           one backend, target and family
LAYER_SEED=7 pytest tests/layers -k neon             other shapes and values
LAYER_SETUPS=toy-rpi5 pytest tests/layers -k toy     more BACKEND-TARGET pairs, comma-separated
LAYER_DRIVER=system pytest tests/layers -k opencl    on this machine's driver, not Oclgrind
"""

import os

import pytest
from nbuild.backends.registry import get_registry
from nbuild.ir.dtypes import F16, F32, I8
from nbuild.lowering.program import RunStep
from nbuild.target import load_target
from support.batch import Batch
from support.dynamic_batch import DynamicBatch
from support.harness import Library, lower_graph
from support.opencl_drivers import get_layer_test_environment

from layers import dynamic_windows, elementwise, products, reductions
from layers.refusals import REFUSAL_RULES, get_main_op

FAMILIES = products.FAMILIES | elementwise.FAMILIES | reductions.FAMILIES
SEED = int(os.environ.get("LAYER_SEED", 0))
SETUPS = [("ref", "aarch64"), ("neon", "aarch64"), ("neon", "rpi5"), ("opencl", "host")]
EXTRA_SETUPS = [
    tuple(setup.split("-", 1)) for setup in os.environ.get("LAYER_SETUPS", "").split(",") if setup
]
REF_ONLY_FAMILIES = {("neon", "lookups"), ("neon", "scans")}


def remove_refused_layers(batch, backend_id, target_name):
    """A backend that has a rule in `REFUSAL_RULES` must refuse exactly the layers that it names."""
    backend, target = get_registry().get(backend_id), load_target(target_name)
    main_ops = {layer.name: get_main_op(layer) for layer in batch.layers}
    refused = {name for name, op in main_ops.items() if backend.supports(op, target)}
    if is_refusal_expected := REFUSAL_RULES.get(backend_id):
        assert refused == {name for name, op in main_ops.items() if is_refusal_expected(op)}
    batch.layers = [layer for layer in batch.layers if layer.name not in refused]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("backend", "target"), SETUPS + EXTRA_SETUPS)
def test_layers(backend, target, family, tmp_path):
    # The seed depends on the target, so that the targets together cover more shapes.
    batch = Batch([SEED, *target.encode()])
    FAMILIES[family](batch)
    remove_refused_layers(batch, backend, target)
    if backend not in REFUSAL_RULES and not batch.layers:
        pytest.skip(f"{backend} refuses every layer of this family")
    assert bool(batch.layers) != ((backend, family) in REF_ONLY_FAMILIES)
    if not batch.layers:
        return
    program = lower_graph(
        batch.whole(), target, [backend], precision="fp16" if family == "fp16" else "fp32"
    )
    steps = program.plans[0].steps
    assert any(isinstance(step, RunStep) and step.backend.id == backend for step in steps)
    batch.check(Library(program, tmp_path).run(batch.feed, **get_layer_test_environment(backend)))


@pytest.mark.parametrize(("target", "precision"), [("aarch64", "fp32"), ("rpi5", "fp16")])
def test_dynamic_windows_on_neon(target, precision, tmp_path):
    batch = DynamicBatch([SEED, *target.encode()])
    dynamic_windows.add_windows(batch, [F16 if precision == "fp16" else F32, I8])
    stages = batch.build_and_check(target, tmp_path, dynamic_windows.RUNS, precision=precision)
    assert not [name for name in stages if name.startswith(("ref:ref_conv", "ref:ref_pool"))]


def test_sample_of_layers_on_system_opencl_driver(tmp_path):
    """The driver compiles too slowly to run all the layers."""
    batch = Batch(SEED)
    for add_layers in FAMILIES.values():
        add_layers(batch)
    remove_refused_layers(batch, "opencl", "host")
    batch.layers = batch.layers[::12]
    batch.check(Library(lower_graph(batch.whole(), "host", ["opencl"]), tmp_path).run(batch.feed))
