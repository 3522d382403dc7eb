"""Catching onnxruntime's errors, and making them readable."""

import re

from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from ssmrt.runtime.errors import printable
from ssmrt.runtime.ort import provider

# onnxruntime's exceptions share no base class below Exception.
ORT_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    MemoryError,
    *(e for e in vars(ort_state).values() if isinstance(e, type) and issubclass(e, Exception)),
)


def one_line(error: Exception) -> str:
    """An onnxruntime error without its status code, source location and C++ signature."""
    text = " ".join(str(error).split())
    text = re.sub(r"^(\[ONNXRuntimeError\] : \d+ : \w+ : )+", "", text)
    text = re.sub(r"Non-zero status code returned while running (\S+) node\. Name:", r"\1 ", text)
    text = re.sub(r"/\S+\.(?:cc|cu|h):\d+ (?:[^()]*\(.*?\)(?: const)? )?", "", text)
    text = re.sub(r"\[with ERRTYPE = [^]]*\] | ; GPU=-?\d+ ; hostname=.*? ; line=\d+", "", text)
    text = re.sub(r" ; expr=(\w+)\(.*\);?", r", in \1", text)
    text = re.sub(rf"{provider.PROVIDER}_\S+ '\S+' Status Message: ", "", text)  # a fused node
    return printable(text.replace(" Status Message:", ":"), 500)
