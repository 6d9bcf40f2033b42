"""Imports model files as graphs of primitives. `base` has the format-neutral entry points."""
