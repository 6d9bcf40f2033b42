from types import SimpleNamespace

import jinja2
import nbuild
import numpy as np
import onnx
import pytest
from nbuild.backends import ref
from nbuild.backends.stage import Code, Stage
from nbuild.emit import kernels
from support import networks, sanitize
from support.c_tools import ARM_GCC, build_with_cmake, capture_output, run_on_arm

SPECIAL_NAMES = ['a*/ #error x /* "b" \\', "??/\n#error y\r", "{{ 1 }} %s é‮ 🙂\\", "x" * 5000]


@pytest.fixture(scope="module")
def bundle():
    return nbuild.build(networks.make_conv_network(), "rpi5", name="net")


def test_special_characters_in_names_are_escaped(tmp_path):
    model = networks.make_gather_network()
    values = [*model.graph.input, *model.graph.output]
    renamed = {value.name: name for value, name in zip(values, SPECIAL_NAMES, strict=False)}
    for value in values:
        value.name = renamed.get(value.name, value.name)
    for number, node in enumerate(model.graph.node):
        node.name = SPECIAL_NAMES[number]
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    built = nbuild.build(model, "aarch64", name="net")
    assert all(file.read_bytes().isascii() for file in built.path.glob("src/**/*.[ch]"))
    build_with_cmake(built.path / "src", tmp_path, flags=["-trigraphs"])
    listing = run_on_arm(tmp_path / "bin/net", "--info")
    assert all(
        f"put{' ' * 2}{name}: " in listing.replace("input   ", "input  ") for name in SPECIAL_NAMES
    )


def test_each_stage_names_its_nodes_and_shapes(bundle):
    text = "".join(file.read_text() for file in bundle.path.glob("src/model/kernels*.c"))
    for expected in ("Conv stem", "Conv depthwise", "Conv pointwise", "-> float32[1, 10]"):
        assert expected in text


def test_stages_of_one_shape_share_code_and_equal_weights():
    text = """net (float[4, 32] x) => (float[4, 32] y) {
        a = MatMul (x, u)  b = MatMul (a, v)  c = MatMul (b, w)  y = Sin (c) }"""
    model = networks.parse_network(text, u=(32, 32), v=(32, 32))
    copy = onnx.numpy_helper.to_array(model.graph.initializer[0])
    model.graph.initializer.append(onnx.numpy_helper.from_array(copy, "w"))
    report = nbuild.build(model, "aarch64", backends="ref", selftest=False).report
    first, second, _ = (stage["kernel"] for stage in report["stages"])
    assert first == second
    assert report["weight_bytes"] // copy.nbytes == 2


def test_equal_definitions_share_a_symbol_and_others_get_a_suffix(monkeypatch):
    loader = jinja2.DictLoader({"ref/kernel": "int {{ symbol }}(void) { return {{ value }}; }"})
    monkeypatch.setattr(kernels, "get_environment", lambda: jinja2.Environment(loader=loader))
    table = kernels.KernelTable("net")

    def add_step(value):
        stage = Stage(code=Code("kernel", "ref/kernel", {"value": value}), inputs=(), outputs=())
        return table.add_step(SimpleNamespace(stage=stage, backend=ref.BACKEND))

    assert [add_step(1), add_step(2), add_step(1)] == ["net_kernel", "net_kernel_2", "net_kernel"]
    (file,) = table.split_into_files()
    assert [definition.text for definition in file.definitions] == [
        "int net_kernel(void) { return 1; }",
        "int net_kernel_2(void) { return 2; }",
    ]


def test_device_code_builds_with_cmake_and_link_time_optimization(tmp_path):
    bundle = nbuild.build(
        networks.make_gather_network(),
        "aarch64",
        name="net",
        backends="opencl,ref",
        place={"*": "opencl"},
    )
    assert list(bundle.path.glob("src/model/kernels_opencl*.h"))
    build_with_cmake(bundle.path / "src", tmp_path, flags=["-flto"])
    assert run_on_arm(tmp_path / "bin/net", "--selftest", "--device", "none").count("PASS") == 1


def test_model_without_stages_builds():
    model = networks.parse_network("net (float[0, 3] x) => (float[0, 3] y) { y = Relu (x) }")
    assert nbuild.build(model, "aarch64").run({"x": np.ones((0, 3))})["y"].shape == (0, 3)


@pytest.mark.parametrize("compiler", [ARM_GCC, "clang"])
def test_sources_build_standalone_and_as_cmake_package(bundle, compiler, tmp_path):
    prefix, user = tmp_path / "installed here", tmp_path / "user"
    build_with_cmake(
        bundle.path / "src", tmp_path / "build", "CMAKE_BUILD_TYPE=Release", compiler=compiler
    )
    capture_output("cmake", "--install", tmp_path / "build", "--prefix", prefix)
    assert run_on_arm(prefix / "bin/net", "--selftest", cpu="cortex-a76").startswith("PASS")
    assert "--target aarch64" in run_on_arm(prefix / "bin/net", "--selftest", status=1)

    user.mkdir()
    (user / "main.c").write_text("#include <net.h>\nint main(void) { return net_model.name[0]; }")
    (user / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(user C)\nfind_package(net REQUIRED)\n"
        "add_executable(user main.c)\ntarget_link_libraries(user net::net)\n"
    )
    build_with_cmake(user, user / "build", f"CMAKE_PREFIX_PATH={prefix}", compiler=compiler)
    run_on_arm(user / "build/user", status=ord("n"))


def test_is_clean_under_sanitizers(bundle, tmp_path):
    sanitize.check_bundle(bundle, tmp_path)
