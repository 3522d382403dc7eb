"""Comparing an exported file with PyTorch, apart from export's own check."""

from collections import Counter

import numpy as np
import onnx
import torch
from torch import nn

from ssmrt.custom_ops import references_only
from ssmrt.runtime import Session
from ssmrt.runtime.native.library import describe_library

BATCH_AND_LENGTH = {0: "batch", 1: "length"}


class Lambda(nn.Module):
    """A module from a function of itself and its inputs, and the parts that this uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def op_counts(path):
    return Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected)


def assert_agrees(path, module, *calls, devices=("cpu", "portable"), tolerance=1e-4):
    """Each call is a tensor or a tuple of them. A GPU, if there is one, joins the CPU."""
    if "cpu" in devices and describe_library().gpu_count:
        devices = (*devices, "cuda")
    sessions = [Session(path, device=device, threads=1) for device in devices]
    for call in calls:
        inputs = call if isinstance(call, tuple) else (call,)
        with torch.no_grad(), references_only():
            expected = torch.utils._pytree.tree_leaves(module(*inputs))
        expected = [tensor.float().numpy() for tensor in expected if torch.is_tensor(tensor)]
        for session in sessions:
            feeds = {spec.name: x.numpy() for spec, x in zip(session.inputs, inputs, strict=True)}
            for actual, wanted in zip(session.run(feeds).values(), expected, strict=True):
                assert relative_error(actual, wanted) < tolerance, session.device
