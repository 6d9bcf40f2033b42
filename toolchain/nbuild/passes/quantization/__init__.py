"""Turns dequantize-compute-quantize patterns into integer operations."""
