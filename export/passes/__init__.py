"""Rewrites of the traced ONNX graph, one to a file."""
