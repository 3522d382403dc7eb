"""The parts of ssmrt.h and of csrc/capi/internal.h that the package calls, in ctypes."""

import ctypes
import struct
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p

import numpy as np

API_VERSION = 2
UNSUPPORTED = 4
SLOTS, PAGES, OUTPUT_ROWS = 0, 1, 2
MAX_LOGPROBS = 100
LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED, NOT_SAMPLED = -1, -2, -3


class SsmrtTensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("row_shape", POINTER(c_int64)),
        ("row_rank", c_int32),
        ("first_axis", c_int32),
        ("element_type", c_int32),
        ("follows_state_type", c_int32),
    )


class SsmrtModelInfo(ctypes.Structure):
    _fields_ = (
        ("family", c_char_p),
        ("tokenizer", c_char_p),
        ("chat_template", c_char_p),
        ("end_tokens", POINTER(c_int32)),
        ("end_token_count", c_int64),
        ("context_limit", c_int64),
        ("token_count", c_int64),
        ("vocabulary", c_int64),
        ("page_size", c_int64),
        ("pools", POINTER(SsmrtTensorInfo)),
        ("outputs", POINTER(SsmrtTensorInfo)),
        ("pool_count", c_int32),
        ("output_count", c_int32),
        ("ring_bytes", c_int64),
        ("max_drafts", c_int32),
    )


class SsmrtContextOptions(ctypes.Structure):
    _fields_ = (
        ("slots", c_int64),
        ("pages", c_int64),
        ("state_type", c_int32),
        ("threads", c_int32),
    )


class SsmrtSampling(ctypes.Structure):
    _fields_ = (
        ("seed", c_uint64),
        ("temperature", c_float),
        ("top_p", c_float),
        ("min_p", c_float),
        ("repetition_penalty", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
        ("top_k", c_int32),
        ("logprobs", c_int32),
        ("history", c_void_p),
        ("history_length", c_int32),
        ("prompt_length", c_int32),
        ("bias_tokens", c_void_p),
        ("bias_values", c_void_p),
        ("bias_count", c_int64),
        ("allowed", c_char_p),
        ("position_offset", c_int32),
    )


class SsmrtChunk(ctypes.Structure):
    _fields_ = (
        ("tokens", c_void_p),
        ("length", c_int32),
        ("previous", c_int32),
        ("past_length", c_int32),
        ("slot", c_int32),
        ("pages", c_void_p),
        ("page_count", c_int32),
        ("output_rows", c_int32),
        ("sampling", c_void_p),
        ("drafts", c_int32),
    )


CHUNK = struct.Struct("".join(field[1]._type_ for field in SsmrtChunk._fields_) + "0P")
"""Packs an `SsmrtChunk` several times as fast as ctypes does, which shows in a large batch."""

_LOGPROB = np.dtype([("token", np.int32), ("value", np.float32)])
SAMPLE = np.dtype([("token", np.int32), ("logprobs", _LOGPROB, (1 + MAX_LOGPROBS,))])
"""`SsmrtSample`, as numpy reads a whole batch of them at once."""

Receiver = ctypes.CFUNCTYPE(None, c_char_p)
_STATUS, _POINTER = c_int32, c_void_p
_COPY: list[type] = [_POINTER, c_int32, _POINTER, c_int64, _POINTER, c_int64]

# Each function's result and parameters.
_FUNCTIONS: dict[str, tuple[type | None, list[type]]] = {
    "last_error": (c_char_p, []),
    "model_create": (_STATUS, [c_uint32, _POINTER]),
    "model_release": (None, [_POINTER]),
    "model_id": (_STATUS, [_POINTER, _POINTER]),
    "model_info": (_STATUS, [_POINTER, _POINTER]),
    "model_report": (_STATUS, [_POINTER, Receiver]),
    "model_release_memory": (None, [_POINTER]),
    "context_create": (_STATUS, [_POINTER, _POINTER, _POINTER]),
    "context_release": (None, [_POINTER]),
    "context_truncate": (_STATUS, [_POINTER, c_int32, c_int32]),
    "context_read": (_STATUS, _COPY),
    "context_write": (_STATUS, _COPY),
    "context_copy_pages": (_STATUS, [_POINTER, _POINTER, _POINTER, c_int64]),
    "snapshot_create": (_STATUS, [_POINTER, _POINTER]),
    "snapshot_release": (None, [_POINTER]),
    "snapshot_save": (_STATUS, [_POINTER, c_int32]),
    "snapshot_restore": (_STATUS, [_POINTER, c_int32]),
    "sample": (_STATUS, [_POINTER, c_int32, c_int32, _POINTER, _POINTER]),
    "batch_create": (_STATUS, [_POINTER, _POINTER]),
    "batch_release": (None, [_POINTER]),
    "batch_submit": (_STATUS, [_POINTER, _POINTER, c_int32, _POINTER]),
    "batch_set_token_states": (_STATUS, [_POINTER, _POINTER, c_int64]),
    "batch_sample": (_STATUS, [_POINTER, _POINTER, c_int64]),
    "batch_keep": (_STATUS, [_POINTER]),
    "batch_wait": (_STATUS, [_POINTER, _POINTER]),
    "batch_read": (_STATUS, [_POINTER, c_char_p, c_int64, c_int64, _POINTER, c_int64]),
    "describe": (c_char_p, []),
    "probe_gpu": (_STATUS, [c_int32]),
    "begin_kernel_log": (None, [c_int32]),
    "end_kernel_log": (c_char_p, []),
    "flush_denormals": (c_uint64, []),
    "restore_float_mode": (None, [c_uint64]),
    "watch_cancellation": (None, [c_void_p]),
}


def declare_functions(library: ctypes.CDLL) -> None:
    """Raises `AttributeError` if the library lacks one."""
    for name, (result, parameters) in _FUNCTIONS.items():
        function = getattr(library, f"ssmrt_{name}")
        function.restype, function.argtypes = result, parameters
