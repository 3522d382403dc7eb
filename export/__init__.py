"""PyTorch to ONNX."""

from ssmrt.export.checkpoint import export_checkpoint
from ssmrt.export.errors import ExportError
from ssmrt.export.module import export
from ssmrt.export.report import Report
from ssmrt.export.upstream import stand_ins

__all__ = ["ExportError", "Report", "export", "export_checkpoint", "stand_ins"]
