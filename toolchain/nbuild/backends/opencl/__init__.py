"""OpenCL 1.2 kernels, specialized to their shapes, for a board's GPU."""

from collections.abc import Mapping
from typing import ClassVar

from nbuild.backends.base import Backend, Handler, Memory
from nbuild.backends.opencl import channelwise, elementwise, gemm, reductions, scans
from nbuild.backends.opencl.constraints import CONSTRAINTS
from nbuild.ir import ops
from nbuild.target import Target


class OpenCLBackend(Backend):
    id = "opencl"
    memory = Memory("OpenCL memory")
    libraries = ("dl",)
    optional = True
    constraints = CONSTRAINTS
    handlers: ClassVar[Mapping[type[ops.Op], Handler]] = {
        ops.Map: elementwise.lower_map,
        ops.Gather: elementwise.lower_gather,
        ops.Scatter: elementwise.lower_scatter,
        ops.Conv: gemm.lower_conv,
        ops.MatMul: gemm.lower_matmul,
        ops.Pool: channelwise.lower_pool,
        ops.Resample: channelwise.lower_resample,
        ops.Reduce: reductions.lower_reduce,
        ops.Softmax: reductions.lower_softmax,
        ops.Normalize: reductions.lower_normalize,
        ops.Cumulate: scans.lower_cumulate,
        ops.Sort: scans.lower_sort,
    }

    def unavailable(self, target: Target) -> str | None:
        return None if target.system == "linux" else "OpenCL needs Linux."

    def has_fp16(self, target: Target) -> bool:
        return True  # every device can store fp16; one with cl_khr_fp16 also multiplies in it


BACKEND = OpenCLBackend()
