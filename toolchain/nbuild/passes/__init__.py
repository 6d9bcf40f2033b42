"""Backend-neutral rewrites. A pass is a module with a function `run(graph: GraphRewriter)`."""

from nbuild.passes.pipeline import optimize

__all__ = ["optimize"]
