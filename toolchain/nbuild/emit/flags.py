"""The compiler flags that the sources require. GCC and Clang accept the same ones."""

from nbuild.target import Target

# Only explicit multiply-adds are fused, so results do not depend on the compiler.
C_FLAGS = ("-O2", "-ffp-contract=off", "-ffunction-sections", "-fdata-sections")
FREESTANDING_FLAGS = ("-ffreestanding", "-fno-stack-protector")
A53_ERRATUM_FLAG = "-mfix-cortex-a53-835769"


def get_cpu_flags(target: Target) -> list[str]:
    """Return the flags of the model's files. The runtime stays ARMv8.0, to check the CPU first."""
    if target.arch != "aarch64":
        return []
    extensions = "".join(f"+{feature}" for feature in sorted(target.features))
    if target.cpu != "generic":
        cpu_flag = f"-mcpu={target.cpu}{extensions}"
    else:
        cpu_flag = f"-march=armv8.2-a{extensions}" if extensions else "-march=armv8-a"
    may_be_a53 = target.cpu in ("generic", "cortex-a53") and not extensions
    return [cpu_flag, A53_ERRATUM_FLAG] if may_be_a53 else [cpu_flag]
