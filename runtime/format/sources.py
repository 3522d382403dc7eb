"""What a model's name on the command line means: an export, or something to be exported."""

import os
import re
from pathlib import Path

from ssmrt.runtime.format.metadata import MODEL_FILE

TIMM_PREFIX = "timm:"

_HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*|gpt2)", re.ASCII)
_CONFIG_FILES = ("config.json", "adapter_config.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


def hub_id(source: str) -> str | None:
    """The hub id that `source` names, unless it is a path or more likely a mistyped one."""
    if source.startswith(TIMM_PREFIX) and not os.path.lexists(source):
        return f"timm/{source.removeprefix(TIMM_PREFIX)}"
    if not (match := _HUB_ID.fullmatch(source)) or source.endswith(".onnx"):
        return None
    is_local = os.path.lexists(source.partition("/")[0])
    return None if is_local else match[1]


def is_checkpoint(source: str) -> bool:
    """Whether `source` must be exported before it can run."""
    path = Path(source).expanduser()
    if path.is_dir():
        has_config = any((path / name).is_file() for name in _CONFIG_FILES)
        return has_config and not (path / MODEL_FILE).is_file()
    return path.suffix in _WEIGHT_SUFFIXES if path.exists() else hub_id(source) is not None


def source_name(source: str) -> str:
    """The last part of a hub id, a folder's name, or a file's stem."""
    if (repository := hub_id(source)) is not None:
        return repository.rpartition("/")[2]
    path = Path(os.path.normpath(Path(source).expanduser().absolute()))
    return path.name if path.is_dir() else path.stem
