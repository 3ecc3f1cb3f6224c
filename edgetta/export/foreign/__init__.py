"""Someone else's .onnx file, made into a bundle's graph: float32 NCHW, any batch, opset 17."""
