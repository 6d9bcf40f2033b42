"""Runs a bundle's program: natively if this machine can, and otherwise under QEMU."""

from nbuild.execute.launch import get_launch_prefix, is_native
from nbuild.execute.program import run_program

__all__ = ["get_launch_prefix", "is_native", "run_program"]
