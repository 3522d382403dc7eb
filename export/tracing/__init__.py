"""From PyTorch code to an ONNX graph."""
