"""Translations of ATen ops that torch.onnx gets wrong on some inputs, or cannot make valid."""

from collections.abc import Callable
from typing import Any

from ssmrt.export.tracing.corrections import cumulative, division, einsum, elementary, structural


def corrections() -> dict[Callable[..., Any], Callable[..., Any]]:
    files = (cumulative, division, einsum, elementary, structural)
    return {op: translation for file in files for op, translation in file.TRANSLATIONS.items()}
