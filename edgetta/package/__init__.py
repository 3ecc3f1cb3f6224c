"""A calibrated policy as one standard ONNX graph."""
