"""Maps a program's addresses to the bases of nbuild_program.h, and sizes the arena."""

from nbuild.arithmetic import align_up
from nbuild.backends.base import HOST
from nbuild.emit.blob import Blob
from nbuild.emit.shape_functions import ShapeLayout
from nbuild.lowering.program import Address, Program, RunStep, ShapeStep

# The terms of NB_WORKSPACE_BYTES. A static assertion in model.c checks the result.
_FIXED_BASE_COUNT, _POINTER_BYTES, _WORKER_BYTES, _BINDING_BYTES = 3, 8, 128, 48


class MemoryMap:
    """The arena holds the planned tensors, any run-time shapes, and the runtime's workspace."""

    def __init__(self, program: Program, weights: Blob) -> None:
        self._program, self._weights = program, weights
        self.shape_layout = ShapeLayout(program)
        shape_bytes = self.shape_layout.nbytes if program.is_dynamic else 0
        self.workspace_offset = program.arena_bytes + align_up(shape_bytes, HOST.alignment)
        tensors_by_role = {
            "INPUT": program.inputs,
            "OUTPUT": program.outputs,
            "STATE": [state.input for state in program.states],
            "NEXT_STATE": [state.output for state in program.states],
        }
        self.base_names = {
            tensor: f"{role}_{index}"
            for role, tensors in tensors_by_role.items()
            for index, tensor in enumerate(tensors)
        }
        steps = (step for plan in program.plans for step in plan.steps + plan.rollback_steps)
        counts = (len(step.operands) for step in steps if isinstance(step, RunStep | ShapeStep))
        self.max_operands = max(counts, default=0) + program.is_dynamic  # and the table of dims
        self.max_backends = max(len(plan.backends) for plan in program.plans)

    @property
    def arena_bytes(self) -> int:
        workspace_bytes = (
            (self._program.settings.threads - 1) * _WORKER_BYTES
            + (_FIXED_BASE_COUNT + len(self.base_names) + self.max_operands) * _POINTER_BYTES
            + self.max_backends * _BINDING_BYTES
        )
        return align_up(self.workspace_offset + workspace_bytes, HOST.alignment)

    def format_address(self, address: Address) -> str:
        """Return the initializer of an `nb_address`."""
        base, offset = address.space.upper(), address.offset
        if address.space == "constant":
            base, offset = "WEIGHTS", offset + self._weights.offsets[address.index]
        elif address.space not in ("arena", "device"):
            base = f"{base}_{address.index}"
        return f"{{{base}, {offset}}}"

    def get_weight_range(self, addresses: list[Address]) -> tuple[int, int]:
        """Return the byte range of the weights that contains every constant in `addresses`."""
        indices = {address.index for address in addresses if address.space == "constant"}
        begins = [self._weights.offsets[i] for i in indices]
        ends = [self._weights.offsets[i] + self._program.constants[i].nbytes for i in indices]
        return min(begins, default=0), max(ends, default=0)
