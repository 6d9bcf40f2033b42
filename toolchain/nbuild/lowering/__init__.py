"""From a graph to a program: control flow, placement, layouts, stages, transfers and memory."""

from nbuild.lowering.pipeline import lower

__all__ = ["lower"]
