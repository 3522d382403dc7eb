"""Telling whether two traces of a model recorded the same thing."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_map

from ssmrt.export.tracing.patches.constants import node_of, untraced

aten = torch.ops.aten
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MOVES = (aten.pad, aten.constant_pad_nd, aten.clone, aten._unsafe_view, aten.detach_)


@dataclass(frozen=True)
class Fingerprint:
    whole: object
    """The ops, with their arguments and shapes, and which of them gave the results."""
    arithmetic: object
    """The ops that compute values, with their constants, but no sizes and no moves of data."""


def fingerprint(results: Sequence[object]) -> Fingerprint:
    """That of the running trace."""
    mode = get_proxy_mode()
    assert mode is not None
    tracer: Any = mode.tracer
    # Arithmetic on sizes is recorded even if only a branch reads it. Its formula stands for it.
    ops = [node for node in tracer.graph.nodes if not isinstance(node.meta.get("val"), _SYMBOLIC)]
    ops = [node for node in ops if not _takes_all(node)]
    places = {node: f"op {place}" for place, node in enumerate(ops)}

    def plain(value: object) -> object:
        if isinstance(value, Node):
            return places.get(value) or plain(
                value.args[0] if _takes_all(value) else value.meta["val"]
            )
        if isinstance(value, _SYMBOLIC):
            return value.node.expr
        if isinstance(value, FakeTensor):
            return [*map(plain, value.shape)]
        if isinstance(value, Tensor):
            return value.shape, value.flatten().contiguous().view(torch.uint8).numpy(
                force=True
            ).tobytes()
        return value

    def source(result: object) -> object:
        return node_of(tracer, result) or result if isinstance(result, Tensor) else result

    def call(node: Node) -> object:
        held = getattr(tracer.root, str(node.target)) if node.op == "get_attr" else None
        return node.target, node.args, node.kwargs, held

    def constant(value: object) -> object:
        return None if isinstance(value, (Node, *_SYMBOLIC)) else plain(value)

    whole = [(call(node), node.meta.get("val")) for node in ops], [*map(source, results)]
    arithmetic = [call(node) for node in ops if not _only_moves(node)]
    with untraced():
        return Fingerprint(tree_map(plain, whole), tree_map(constant, arithmetic))


def _only_moves(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view or getattr(node.target, "overloadpacket", None) in _MOVES


def _takes_all(node: Node) -> bool:
    """PyTorch skips `x[:, 0:]` only if it knows a bound on the size."""
    is_slice = node.target is aten.slice.Tensor and node.args[2:] == (0, sys.maxsize)
    return is_slice or node.target is aten.alias.default
