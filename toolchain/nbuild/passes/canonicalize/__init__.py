"""Algebraic simplification, constant folding and pattern recognition."""
