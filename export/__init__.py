"""PyTorch to ONNX."""

from ssmrt.export.errors import ExportError

__all__ = ["ExportError"]
