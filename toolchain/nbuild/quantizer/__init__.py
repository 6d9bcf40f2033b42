"""Post-training quantization: converts a float ONNX model to an int8 model in QDQ format."""

import nbuild.verification.onnx_reference  # noqa: F401  # disables ONNX Runtime's telemetry
