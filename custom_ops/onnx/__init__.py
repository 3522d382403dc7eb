"""The portable bodies: each op as a model-local ONNX function that stock onnxruntime runs."""

from ssmrt.custom_ops.onnx.functions import OPSET, attach_bodies

__all__ = ["OPSET", "attach_bodies"]
