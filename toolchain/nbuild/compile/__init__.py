"""Compiles a bundle's sources for its target, with the Clang in the ziglang package."""

from nbuild.compile.bundle import CompiledBundle, compile_bundle

__all__ = ["CompiledBundle", "compile_bundle"]
