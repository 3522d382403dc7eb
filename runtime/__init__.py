"""Runs exported models.

`Session` takes tensors, `Generator` runs language models, and `Pipeline` turns text, images and
audio into vectors, labels or text.
"""

import os
import sys

# onnxruntime reports usage over the network unless this is set before it is first imported.
if "ORT_DISABLE_TELEMETRY" not in os.environ:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if "onnxruntime" in sys.modules:
        sys.modules["onnxruntime"].disable_telemetry_events()

from ssmrt.runtime.cancellation import Cancellation
from ssmrt.runtime.errors import (
    ContextLengthError,
    DeviceError,
    InferenceError,
    InputError,
    ModelError,
    OverloadedError,
    SsmrtError,
)
from ssmrt.runtime.format.task import AudioInput, ImageInput, TextInput
from ssmrt.runtime.generator import Generator
from ssmrt.runtime.native.dlpack import GpuTensor
from ssmrt.runtime.native.library import cmake_prefix_path, include_path, library_path
from ssmrt.runtime.session import Session, Stream
from ssmrt.runtime.tasks.media import MediaLimits
from ssmrt.runtime.tasks.pipeline import Pipeline
from ssmrt.runtime.tasks.results import Classification, Entity
from ssmrt.runtime.types.limits import Limits, Statistics
from ssmrt.runtime.types.prompts import Chat
from ssmrt.runtime.types.request import Request
from ssmrt.runtime.types.results import Chunk, Logprob, Reply, Result, ToolCall, Usage
from ssmrt.runtime.types.sampling import Sampling
from ssmrt.runtime.types.state import State
from ssmrt.runtime.types.tensors import StateSpec, TensorSpec

__all__ = [
    "AudioInput",
    "Cancellation",
    "Chat",
    "Chunk",
    "Classification",
    "ContextLengthError",
    "DeviceError",
    "Entity",
    "Generator",
    "GpuTensor",
    "ImageInput",
    "InferenceError",
    "InputError",
    "Limits",
    "Logprob",
    "MediaLimits",
    "ModelError",
    "OverloadedError",
    "Pipeline",
    "Reply",
    "Request",
    "Result",
    "Sampling",
    "Session",
    "SsmrtError",
    "State",
    "StateSpec",
    "Statistics",
    "Stream",
    "TensorSpec",
    "TextInput",
    "ToolCall",
    "Usage",
    "cmake_prefix_path",
    "include_path",
    "library_path",
]
