"""Simulates sampled instructions in llvm-mca's model of a core's pipeline."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbuild.errors import NbuildError
from nbuild.target import Target

_LLVM_VERSIONS = range(30, 18, -1)  # before 19, llvm-mca aborts on an unsupported instruction
_ATTRIBUTES = "-mattr=+v8.2a,+dotprod,+fullfp16,+fp16fml,+rcpc,+crypto"
_VECTOR_REGISTER_PATTERN = re.compile(r"\b(v\d+\.|q\d+\b)")

# LLVM's scheduling model, and the dispatch width in micro-operations per cycle. Its models of the
# in-order Cortex-A53 and A55 are too inaccurate to use.
_A72, _A76 = ("cortex-a72", 5), ("neoverse-n1", 8)
_MODELS_BY_CPU = {
    **dict.fromkeys(("generic", "cortex-a57", "cortex-a72"), _A72),
    **dict.fromkeys(("cortex-a76", "cortex-a77", "cortex-a78", "cortex-a78ae"), _A76),
    "neoverse-n1": _A76,
}


@dataclass(frozen=True)
class PipelineStatistics:
    cycles_per_instruction: float
    vector_share: float  # the fraction of instructions that use a 128-bit register


@dataclass(frozen=True)
class PipelineModel:
    llvm_version: int
    cpu: str
    dispatch_width: int

    def simulate_streams(self, streams: Sequence[np.ndarray]) -> list[PipelineStatistics]:
        """Each stream is a non-empty array of instruction words."""
        assembly = self._disassemble_words(np.unique(np.concatenate(streams)))
        vector_words = [
            word for word, text in assembly.items() if _VECTOR_REGISTER_PATTERN.search(text)
        ]
        listings = (
            "".join(assembly.get(word, "nop\n") for word in stream.tolist()) for stream in streams
        )
        summary = self._run_tool(
            "mca",
            f"-mtriple=aarch64 {_ATTRIBUTES} -mcpu={self.cpu} -dispatch={self.dispatch_width}"
            " -iterations=1 -call-latency=1 -skip-unsupported-instructions=any"
            " -all-views=false -summary-view",
            "".join(f"# LLVM-MCA-BEGIN\n{listing}# LLVM-MCA-END\n" for listing in listings),
        )
        totals = re.findall(r"^Instructions:\s+(\d+)\nTotal Cycles:\s+(\d+)", summary, re.M)
        return [
            PipelineStatistics(
                cycles_per_instruction=int(cycles) / int(instructions),
                vector_share=float(np.isin(stream, vector_words).mean()),
            )
            for stream, (instructions, cycles) in zip(streams, totals, strict=True)
        ]

    def _disassemble_words(self, words: np.ndarray) -> dict[int, str]:
        """Return a line of assembly for each word that is a valid instruction."""
        options = f"--disassemble --show-encoding -triple=aarch64 {_ATTRIBUTES}"
        listing = self._run_tool("mc", options, " ".join(map(hex, words.tobytes())))
        return {
            int.from_bytes([int(byte, 16) for byte in encoding.split(",")], "little"): f"{text}\n"
            for text, encoding in re.findall(r"^(.*?)\s*//.*\bencoding: \[(.*)\]", listing, re.M)
        }

    def _run_tool(self, name: str, options: str, input_text: str) -> str:
        command = [f"llvm-{name}-{self.llvm_version}", *options.split()]
        result = subprocess.run(command, input=input_text, text=True, capture_output=True)
        if result.returncode:
            raise NbuildError(f"{command[0]} failed: {result.stderr.strip()[-400:]}")
        return result.stdout


def find_pipeline_model(target: Target) -> PipelineModel | str:
    """Return the model of the target's core, or a sentence that states why there is none."""
    if target.cpu not in _MODELS_BY_CPU:
        return f"llvm-mca has no usable model of the {target.cpu}."
    for version in _LLVM_VERSIONS:
        if shutil.which(f"llvm-mca-{version}") and shutil.which(f"llvm-mc-{version}"):
            return PipelineModel(version, *_MODELS_BY_CPU[target.cpu])
    return "For modelled cycles, install llvm-mca with: sudo apt install llvm-22 (or 19 and up)."
