"""The types that a model can be exported in."""

from typing import Literal

import torch

from ssmrt.export.errors import ExportError

DType = Literal["fp32", "fp16", "bf16"]

_TORCH_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def torch_type(dtype: DType) -> torch.dtype:
    if dtype not in _TORCH_TYPES:
        raise ExportError(f"dtype {dtype!r} is not supported; use {', '.join(_TORCH_TYPES)}")
    return _TORCH_TYPES[dtype]
