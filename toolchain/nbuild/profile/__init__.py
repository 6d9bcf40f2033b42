"""Per-stage profiles of a bundle: measured times where it can run, modelled cycles under QEMU."""

from nbuild.profile.profiler import profile
from nbuild.profile.result import Profile, StageProfile

__all__ = ["Profile", "StageProfile", "profile"]
