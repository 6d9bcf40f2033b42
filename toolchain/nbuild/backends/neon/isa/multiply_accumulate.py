"""The GEMM's instructions. Each adds a weight vector times one input lane to an accumulator."""

from dataclasses import dataclass

import numpy as np

from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES
from nbuild.ir.dtypes import F16, F32, I8, I16, I32, DType
from nbuild.target import CoreSpec, Target

DOT_DEPTH = 4  # int8 elements in a lane of SDOT


@dataclass(frozen=True)
class MultiplyAccumulateInstruction:
    intrinsic: str  # takes (accumulator, weights, input, lane)
    element_type: DType
    accumulator_type: DType
    lane_depth: int = 1  # input elements in a lane
    cycles: float | None = None  # reciprocal throughput, if it cannot use every vector pipe
    emulates_dot: bool = False  # it broadcasts each half of a lane to a register, for SMULL

    @property
    def weight_count(self) -> int:
        """The weights that it multiplies into one accumulator."""
        return VECTOR_TYPES[self.accumulator_type].lane_count * self.lane_depth

    def get_reciprocal_throughput(self, core: CoreSpec) -> float:
        return self.cycles or 1 / core.vector_pipes


FMLA_F32 = MultiplyAccumulateInstruction("vfmaq_laneq_f32", F32, F32)
FMLA_F16 = MultiplyAccumulateInstruction("vfmaq_laneq_f16", F16, F16)
SMLAL_I16 = MultiplyAccumulateInstruction("nb_vmlal_laneq_s16", I16, I32, cycles=1)
SDOT = MultiplyAccumulateInstruction("vdotq_laneq_s32", I8, I32, DOT_DEPTH)
# Adds two products in 16 bits; see `overflows_paired_dot`.
PAIRED_DOT = MultiplyAccumulateInstruction("nb_vdot_paired_laneq", I8, I32, DOT_DEPTH, 2, True)
UNPAIRED_DOT = MultiplyAccumulateInstruction(
    "nb_vdot_unpaired_laneq", I8, I32, DOT_DEPTH, 2.3, True
)


def select_instruction(dtype: DType, target: Target) -> MultiplyAccumulateInstruction:
    """Return an instruction that is correct for any operands of `dtype`."""
    if dtype == I8:
        return SDOT if "dotprod" in target.features else UNPAIRED_DOT
    return {F16: FMLA_F16, I16: SMLAL_I16, F32: FMLA_F32}[dtype]


def compute_peak_rate(dtype: DType, target: Target) -> float:
    """The multiply-adds per cycle of one core's fastest instruction for `dtype`."""
    instruction = select_instruction(dtype, target)
    instruction = PAIRED_DOT if instruction is UNPAIRED_DOT else instruction
    return instruction.weight_count / instruction.get_reciprocal_throughput(target.core)


def overflows_paired_dot(weights: np.ndarray) -> bool:
    """Whether two products that share 16 bits can both be -128 * -128. `weights` is `[..., 4]`."""
    is_minimum = weights == -128
    return bool(np.any(is_minimum[..., :2] & is_minimum[..., 2:]))
