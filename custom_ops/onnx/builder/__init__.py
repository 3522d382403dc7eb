"""A small language for writing ONNX function bodies in Python."""
