"""Compares compiled models with a reference runtime. Only `onnx_reference` knows ONNX."""
