"""Turns `LoopNest` and `Cascade` operations into stages."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

from nbuild.backends.base import Settings
from nbuild.backends.indexing import make_index_names, unravel_index
from nbuild.backends.neon.codegen.calls import MicrokernelCall, make_call
from nbuild.backends.neon.codegen.microkernel import MicrokernelParams, generate_microkernel
from nbuild.backends.neon.kernels.base import Microkernel
from nbuild.backends.neon.schedule.cascade import Cascade, plan_rolling_buffers
from nbuild.backends.neon.schedule.loop_nest import LoopNest
from nbuild.backends.stage import Code, Stage
from nbuild.ir.dims import Extent
from nbuild.ir.tensor import View


@dataclass(frozen=True)
class CascadeMember:
    """A kernel in templates/neon/cascade.c.j2. The window's fields are along the image's rows."""

    kernel: MicrokernelParams
    call: MicrokernelCall
    calls_per_image: Extent
    rows_per_call: int
    window_stride: int
    window_pad: int
    window_extent: int
    input_offset: Extent  # within a row of the rolling buffer that it reads
    panel_group_count: Extent
    checks_overflow: bool


def make_loop_nest_stages(op: LoopNest, settings: Settings) -> list[Stage]:
    tiled, kernel = op.kernel, op.kernel.kernel
    kernel_params, operands = generate_microkernel(tiled)
    inputs = _list_stage_inputs(kernel, [operands])
    indices = make_index_names(kernel.call_shape)
    params = {
        "kernel": kernel_params,
        "call": make_call(tiled, operands.values(), inputs, indices),
        "schedule": op.schedule,
        "row_indices": unravel_index("output_row", indices, kernel.call_shape),
        "checks_overflow": kernel.checks_overflow,
    }
    stage = Stage(
        code=Code(tiled.name, "neon/loop_nest.c.j2", params),
        inputs=inputs,
        outputs=(op.output if kernel.takes_call_index else kernel.space.output,),
        work=op.schedule.item_count,
        cycles=tiled.get_cycles(),
        multiply_adds=op.model_multiply_adds,
        needs_outlier_guard=kernel.needs_outlier_guard,
        sources=op.sources,
    )
    return [stage]


def make_cascade_stages(op: Cascade, settings: Settings) -> list[Stage]:
    kernels = [tiled.kernel for tiled in op.kernels]
    generated = [generate_microkernel(tiled) for tiled in op.kernels]
    inputs = _list_stage_inputs(kernels[0], (operands for _, operands in generated))
    members = []
    for index, tiled in enumerate(op.kernels):
        (kernel_params, operands), space = generated[index], tiled.kernel.space
        member = CascadeMember(
            kernel=kernel_params,
            call=make_call(tiled, operands.values(), inputs, ("image", f"row{index}")),
            calls_per_image=tiled.kernel.call_shape[1],
            rows_per_call=tiled.kernel.rows_per_call,
            window_stride=space.window.strides[1],
            window_pad=space.window.pads[1],
            window_extent=space.window.get_extent(1),
            input_offset=space.input.offset if space.input else 0,
            panel_group_count=tiled.tiling.panel_group_count,
            checks_overflow=tiled.kernel.checks_overflow,
        )
        members.append(member)
    buffers = plan_rolling_buffers(op.kernels)
    params = {
        "members": members,
        "buffers": buffers,
        "checks_overflow": any(kernel.checks_overflow for kernel in kernels),
    }
    name = "_".join(("cascade", *(kernel.family for kernel in kernels)))
    stage = Stage(
        code=Code(name, "neon/cascade.c.j2", params),
        inputs=inputs,
        outputs=op.outputs,
        work=kernels[-1].call_count,
        scratch_bytes=sum(buffer.byte_count for buffer in buffers),
        cycles=sum(tiled.get_cycles() for tiled in op.kernels),
        multiply_adds=op.model_multiply_adds,
        needs_outlier_guard=any(kernel.needs_outlier_guard for kernel in kernels),
        sources=op.sources,
    )
    return [stage]


def _list_stage_inputs(
    first_kernel: Microkernel, operands: Iterable[Mapping[str, View]]
) -> tuple[View, ...]:
    views = chain([first_kernel.space.input], *(each.values() for each in operands))
    return tuple(dict.fromkeys(filter(None, views)))
