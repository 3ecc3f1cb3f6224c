"""ONNX graphs: tracing and checking them, their features and maps, FP16 and INT8."""
