"""Letting a model read the values of tensors that do not depend on its inputs.

S4 branches on `self.l_kernel.item()`, a buffer. A trace has only fake tensors, and would take that
for a branch on the input. So the part of the graph behind such a tensor is run on the real weights.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ssmrt.export.tracing.patches.interception import Interceptors

_READERS = [
    *(getattr(Tensor, f"__{name}__") for name in ("array", "bool", "complex", "float", "index")),
    *(getattr(o, n) for o in (torch, Tensor) for n in ("allclose", "equal", "is_nonzero")),
    Tensor.__int__,
    Tensor.item,
    Tensor.numpy,
    Tensor.tolist,
]


class _NotConstantError(Exception):
    pass


@contextmanager
def untraced() -> Iterator[None]:
    """Within a trace, compute with real tensors and record nothing."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


def constant_readers(module: nn.Module) -> Callable[[], Interceptors]:
    """Call this before a trace, and its result once `module` holds the trace's fake weights."""
    real = _weights(module)

    def readers() -> Interceptors:
        if (mode := get_proxy_mode()) is None:
            return {}
        nodes = {name: node_of(mode.tracer, fake) for name, fake in _weights(module).items()}
        known = {node: real[name] for name, node in nodes.items() if node and name in real}
        return {reader: partial(_read, mode.tracer, known, reader) for reader in _READERS}

    return readers


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def node_of(tracer: Any, tensor: Tensor) -> Node | None:
    """The node of the running trace that stands for `tensor`."""
    slot = get_proxy_slot(tensor, tracer, None)
    return slot.proxy.node if slot else None


def _read(
    tracer: Any, known: Mapping[Node, Tensor], reader: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    def value(tensor: Tensor) -> Tensor:
        if node := node_of(tracer, tensor):
            return _replay(tracer, known, node)
        if isinstance(tensor, FakeTensor):
            raise _NotConstantError
        return tensor  # a plain attribute that no op has touched yet

    try:
        with untraced():
            return reader(*tree_map_only(Tensor, value, args), **kwargs)
    except _NotConstantError:
        return None


def _replay(tracer: Any, known: Mapping[Node, Tensor], wanted: Node) -> Tensor:
    needed = _causes(wanted)
    values = dict[Node, Any]()
    for node in (node for node in wanted.graph.nodes if node in needed):
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node.op == "call_function" and not is_random:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
            continue
        source = getattr(tracer.root, node.target) if node.op == "get_attr" else known.get(node)
        if not isinstance(source, Tensor) or isinstance(source, FakeTensor):
            raise _NotConstantError
        values[node] = source.clone()  # the graph may write to it
    result: Tensor = values[wanted]
    return result


def _causes(wanted: Node) -> set[Node]:
    """The nodes that `wanted` comes from, and those that have written to their memory."""
    writes = [node for node in wanted.graph.nodes if _is_write(node)]
    needed, memory, pending = set[Node](), set[int](), [wanted]
    while pending:
        node = pending.pop()
        if node not in needed:
            needed.add(node)
            memory |= _storages(node)
            pending += node.all_input_nodes
        if not pending:
            pending = [
                write for write in writes if write not in needed and _storages(write) & memory
            ]
    return needed


def _is_write(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _storages(node: Node) -> set[int]:
    tensors = (leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor))
    return {tensor.untyped_storage()._cdata for tensor in tensors}
