"""Estimates cycles and code size from the target's description of its core."""
