"""Neither PoCL nor Oclgrind has cl_khr_fp16, so Clang checks what such a device would compile."""

import subprocess

from layers.products import add_fp16_products
from nbuild.compile import zig
from support.batch import Batch
from support.harness import Library, lower_graph
from support.tools import require_file

SOURCE_PRINTER = """
#include <stdio.h>
#include "nbuild_program.h"
#include "net.h"
#include "opencl/kernels.h"
#include "opencl/prelude.h"

int main(void)
{
    const nb_plan *plan = net_model.program->plans;
    puts(prelude);
    for (const nb_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        const nb_opencl_kernel *kernel = step->code;
        if (step->kind == NB_STEP_DEVICE)
            printf("#ifndef _%1$s\\n#define _%1$s\\n%2$s#endif\\n", kernel->name, kernel->source);
    }
}
"""


def test_products_multiply_in_half_only_with_cl_khr_fp16(tmp_path):
    header = require_file("/usr/lib/*/oclgrind/*/opencl-c.h", "oclgrind")
    batch = Batch()
    add_fp16_products(batch)
    library = Library(lower_graph(batch.whole(), "host", ["opencl"], precision="fp16"), tmp_path)
    (tmp_path / "printer.c").write_text(SOURCE_PRINTER)
    includes = [f"-I{tmp_path}/src/runtime/{directory}" for directory in ("include", "backends")]
    source = subprocess.check_output(library.link(tmp_path / "printer.c", *includes))
    (tmp_path / "net.cl").write_bytes(source)

    def compile_to_llvm(*flags):
        command = ["clang", "-target", "aarch64-linux", "-cl-std=CL1.2", "-Werror", "-O0", *flags]
        command += ["-Xclang", "-cl-ext=+cl_khr_fp16", "-cl-no-stdinc", "-include", header]
        zig.run_zig([*command, "-S", "-emit-llvm", "net.cl", "-o", "net.ll"], tmp_path)
        return (tmp_path / "net.ll").read_text()

    assert "fmuladd.v8f16" in compile_to_llvm("-DNB_HAS_HALF")
    assert "fmuladd.v8f16" not in compile_to_llvm()
