"""The files with which onnxruntime-genai opens an exported language model."""

from ssmrt.export.genai.folder import GenaiFiles, prepare_genai
from ssmrt.export.genai.process import require_genai

__all__ = ["GenaiFiles", "prepare_genai", "require_genai"]
