"""A language model's checkpoint to an exported folder."""

from ssmrt.export.checkpoint.pipeline import export_checkpoint

__all__ = ["export_checkpoint"]
