"""PyTorch to ONNX."""

from ssmrt.export.checkpoint import export_checkpoint
from ssmrt.export.errors import ExportError
from ssmrt.export.mamba_stand_ins import stand_ins
from ssmrt.export.module.pipeline import export
from ssmrt.export.report import Report

__all__ = ["ExportError", "Report", "export", "export_checkpoint", "stand_ins"]
