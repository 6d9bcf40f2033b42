"""Two bundles of one name never run in place of each other."""

import platform
import subprocess

import nbuild
import numpy as np
import pytest
from nbuild.compile import zig
from support.c_tools import capture_output
from support.commands import write_model

CALLER = """
#include "model.h"
float FUNCTION(void)
{
    static _Alignas(64) unsigned char arena[MODEL_ARENA_BYTES];
    float x[2] = {1, 1}, y[2] = {0};
    nb_session session;
    nb_open(&session, &model_model, arena, sizeof arena, NULL);
    nb_run(&session, (const void *[]){x}, (void *[]){y});
    nb_close(&session);
    return y[0];
}
"""
LINKERS = {
    "GNU ld": ["gcc"],
    "LLD": [zig.INSTALL_DIRECTORY / "zig", "cc", "-target", f"{platform.machine()}-linux-musl"],
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds the bundles `a` and `b`, which differ only in their weights, and a caller of each."""
    directory = tmp_path_factory.mktemp("collisions")
    text = "net (float[2] x) => (float[2] y) { y = Mul(x, w) }"
    for name, weight in (("a", 2.0), ("b", 3.0)):
        weights = np.float32([weight, 0])
        model = write_model(directory / f"{name}_source/model.onnx", text, w=weights)
        nbuild.build(model, "host", directory / name, selftest=False)
        (directory / f"{name}.c").write_text(CALLER.replace("FUNCTION", f"run_{name}"))
        capture_output("gcc", "-c", "-fPIC", f"-I{name}/include", f"{name}.c", cwd=directory)
    return directory


def write_main(directory, condition):
    source = f"float run_a(void), run_b(void);\nint main(void) {{ return !({condition}); }}"
    (directory / "main.c").write_text(source)


def link_program(directory, linker, *inputs):
    command = [*linker, "main.c", *inputs, "-pthread", "-o", "program"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


@pytest.mark.parametrize("linker", LINKERS.values(), ids=LINKERS)
def test_static_libraries_bind_correctly_or_fail_to_link(directory, linker):
    a, b = "a/lib/libmodel.a", "b/lib/libmodel.a"
    write_main(directory, "run_a() == 2 && run_b() == 3")
    assert "model_model" in link_program(directory, linker, "a.o", "b.o", a, b).stderr
    write_main(directory, "run_a() == 2")
    assert "undefined" in link_program(directory, linker, "a.o", b).stderr
    assert link_program(directory, linker, "a.o", a).returncode == 0
    for libraries in ([a], [a, b], [b, a]):
        if link_program(directory, linker, "a.o", *libraries).returncode == 0:
            capture_output(directory / "program")


def test_shared_libraries_each_run_their_own_model(directory):
    for name in "ab":
        inputs = f"{name}.o", f"{name}/lib/libmodel.a"
        capture_output("gcc", "-shared", *inputs, "-o", f"{name}.so", cwd=directory)
    write_main(directory, "run_a() == 2 && run_b() == 3")
    assert link_program(directory, ["gcc"], directory / "a.so", directory / "b.so").returncode == 0
    capture_output(directory / "program")


def test_both_headers_in_one_file_fail_to_compile(directory):
    headers = ["-include", "a/include/model.h", "-include", "b/include/model.h"]
    output = capture_output(
        "gcc", "-fsyntax-only", *headers, "a.c", "-Ia/include", status=1, cwd=directory
    )
    assert "two bundles are named model" in output
