"""The part of ssmrt.h that the package itself does not bind, for tests that call it from Python."""

import ctypes
import weakref
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_int64, c_void_p

import numpy as np

from ssmrt.runtime import Generator, library_path
from ssmrt.runtime.format.model_file import ONNX_TYPES
from ssmrt.runtime.native import binding
from ssmrt.runtime.native.library import last_error
from tests.runtime.test_stored import STORED

INVALID_ARGUMENT, FAILED, OUT_OF_MEMORY, UNSUPPORTED, OUT_OF_RANGE, FILE_ERROR = range(1, 7)
LENGTH, END, STOPPED = range(1, 4)
OnToken = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(c_int32))
_DTYPES = {number: dtype for dtype, number in ONNX_TYPES.items()}


class Request(ctypes.Structure):
    _fields_ = (
        ("sequence", c_void_p),
        ("sampling", binding.SsmrtSampling),
        ("max_tokens", c_int32),
        ("ignore_end_tokens", c_int32),
        ("on_token", OnToken),
        ("user", c_void_p),
        ("generated", c_int32),
        ("finish_reason", c_int32),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("bytes", c_int64),
        ("shape", POINTER(c_int64)),
        ("rank", c_int32),
        ("element_type", c_int32),
        ("value", c_void_p),
    )


class Outputs(ctypes.Structure):
    _fields_ = (("tensors", POINTER(Tensor)), ("count", c_int32))


class CError(Exception):
    def __init__(self, status):
        super().__init__(last_error())
        self.status = status


_library = None


def library():
    """Python's onnxruntime must reach the library first, or it would load a second copy."""
    global _library
    if _library is None:
        Generator(STORED / "0.1" / "fp32", "cpu", 1).close()
        _library = ctypes.CDLL(library_path())
    return _library


def call(name, *arguments):
    if status := getattr(library(), f"ssmrt_{name}")(*arguments):
        raise CError(status)


class Handle:
    def __init__(self, function, *arguments):
        handle = self._as_parameter_ = c_void_p()
        call(function, *arguments, byref(handle))
        kind = function.partition("_")[0]
        self.release = weakref.finalize(self, getattr(library(), f"ssmrt_{kind}_release"), handle)


class Model(Handle):
    def __init__(self, path, device="cpu"):
        super().__init__("model_open", binding.API_VERSION, bytes(path), device.encode())
        info = POINTER(binding.SsmrtModelInfo)()
        call("model_info", self, byref(info))
        self.info = info.contents

    def metadata(self, key):
        value = c_char_p()
        call("model_metadata", self, key.encode(), byref(value))
        return value.value


class Context(Handle):
    def __init__(self, model, **options):
        options = binding.SsmrtContextOptions(threads=1, **options)
        super().__init__("context_create", model, byref(options))
        self.model = model

    def sequence(self, tokens=()):
        return Sequence(self, "sequence_create", self).append(tokens)

    def load(self, path):
        return Sequence(self, "sequence_load", self, bytes(path))


class Sequence(Handle):
    def __init__(self, context, *call):
        super().__init__(*call)
        self.context = context

    def append(self, tokens):
        call("sequence_append", self, (c_int32 * len(tokens))(*tokens), len(tokens))
        return self

    def fork(self):
        return Sequence(self.context, "sequence_fork", self)

    def truncate(self, length):
        call("sequence_truncate", self, length)

    def save(self, path):
        call("sequence_save", self, bytes(path))
        return path

    @property
    def tokens(self):
        tokens, count = POINTER(c_int32)(), c_int32()
        call("sequence_tokens", self, byref(tokens), byref(count))
        return tokens[: count.value]

    def request(self, on_token=None, **fields):
        request = Request()
        call("request_init", byref(request), self)
        for name, value in fields.items():
            setattr(request if hasattr(request, name) else request.sampling, name, value)
        if on_token:
            request.on_token = OnToken(lambda _, sample: on_token(sample[0]))
        return request

    def generate(self, **fields):
        """The reply's tokens, and why it ended."""
        before = len(self.tokens)
        [done] = generate([self.request(**fields)])
        assert len(self.tokens) == before + done.generated
        return self.tokens[before:], done.finish_reason


def generate(requests):
    together = (Request * len(requests))(*requests)
    call("generate", together, len(requests))
    return together


def logits(*sequences):
    found = np.empty((len(sequences), sequences[0].context.model.info.token_count), np.float32)
    handles = (c_void_p * len(sequences))(*(each._as_parameter_ for each in sequences))
    target = found.ctypes.data_as(POINTER(c_float))
    call("logits", handles, len(sequences), target, c_int64(found.size))
    return found


def _run(function, handle, inputs):
    tensors = (Tensor * len(inputs))()
    for tensor, (name, array) in zip(tensors, inputs.items(), strict=True):
        tensor.name, tensor.data, tensor.bytes = name.encode(), array.ctypes.data, array.nbytes
        tensor.shape, tensor.rank = (c_int64 * array.ndim)(*array.shape), array.ndim
        tensor.element_type = ONNX_TYPES[array.dtype]
    outputs = POINTER(Outputs)()
    call(function, handle, tensors, len(inputs), byref(outputs))
    results = {
        each.name.decode(): np.frombuffer(
            ctypes.string_at(each.data, each.bytes), _DTYPES[each.element_type]
        ).reshape(each.shape[: each.rank])
        for each in outputs.contents.tensors[: outputs.contents.count]
    }
    library().ssmrt_outputs_release(outputs)
    return results


class Module(Handle):
    def __init__(self, path, device="cpu"):
        super().__init__("module_open", binding.API_VERSION, bytes(path), device.encode(), 1)

    def run(self, **inputs):
        return _run("module_run", self, inputs)

    def stream(self, batch=1):
        return Stream("stream_create", self, c_int64(batch))


class Stream(Handle):
    def feed(self, **inputs):
        return _run("stream_feed", self, inputs)

    def flush(self, **inputs):
        return _run("stream_flush", self, inputs)

    def fork(self):
        return Stream("stream_fork", self)
