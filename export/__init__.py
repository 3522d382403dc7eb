"""PyTorch to ONNX."""

from ssmrt.export.checkpoint import export_checkpoint
from ssmrt.export.errors import ExportError
from ssmrt.export.mamba_stand_ins import stand_ins
from ssmrt.export.module.pipeline import export
from ssmrt.export.report import Report
from ssmrt.export.tasks.attaching import attach_task

__all__ = ["ExportError", "Report", "attach_task", "export", "export_checkpoint", "stand_ins"]
