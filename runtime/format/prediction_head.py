"""The file of a language model's prediction head, and the model's metadata that announces it.

The head is a packed graph of its own beside the model, so the model's graph is the same with and
without it. It has the model's signature and one more input, `TOKEN_STATES`. A compiled model that
announces a head has an output of that name.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import pydantic

from ssmrt.runtime.errors import ModelError

VERSION = 1
HEAD_FILE = "prediction_head.onnx"
HEAD_KEY = "ssmrt.prediction_head"
TOKEN_STATES = "token_states"
"""(tokens, width): the output of the model's last norm."""


@dataclass(frozen=True, kw_only=True)
class HeadMetadata:
    version: int = VERSION
    fingerprint: str = ""
    """That in the head's own language metadata."""


def write_head_metadata(fingerprint: str) -> dict[str, str]:
    """The entry to add to the model's `metadata_props`."""
    return {HEAD_KEY: json.dumps(asdict(HeadMetadata(fingerprint=fingerprint)))}


def read_head_metadata(entries: Mapping[str, str]) -> HeadMetadata | None:
    """None for a model without a head. The version is checked only when the head is opened."""
    if HEAD_KEY not in entries:
        return None
    try:
        return pydantic.TypeAdapter(HeadMetadata).validate_json(entries[HEAD_KEY])
    except pydantic.ValidationError:
        raise ModelError(f"the model's metadata is damaged ({HEAD_KEY}); export it again") from None
