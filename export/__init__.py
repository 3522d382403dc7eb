"""PyTorch to ONNX."""

from ssmrt.export.errors import ExportError
from ssmrt.export.module import export
from ssmrt.export.report import Report

__all__ = ["ExportError", "Report", "export"]
