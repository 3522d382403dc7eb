"""`scaled_dot_product_attention` and `nn.MultiheadAttention`, on the `Attention` op."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from types import BuiltinFunctionType, FunctionType

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ssmrt.custom_ops import attention
from ssmrt.export.tracing.patches.interception import Interceptors
from ssmrt.export.tracing.patches.patch import Patch

_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def _is_one(size: int) -> bool:
    return statically_known_true(size == 1)


def _scaled_dot_product(
    query: Tensor,  # (..., heads, queries, head_dim)
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The result, or None for a call that the op cannot make."""
    rank = query.dim()
    if dropout_p or query.dtype not in _TYPES or not rank == key.dim() == value.dim():
        return None
    is_unpaired = rank > 2 and statically_known_true(key.shape[-3] != value.shape[-3])
    if is_unpaired or isinstance(scale, torch.SymFloat):
        return None
    parts = [query, key, value]
    if attn_mask is not None:
        parts.append(attn_mask[(None,) * (rank - attn_mask.dim())])
    if rank < 4:  # with a single head, no data has to move
        new_axes = (slice(None), None) if rank == 3 and not enable_gqa else (None,) * (4 - rank)
        parts = [part[new_axes] for part in parts]
    heads = [_is_one(part.shape[-3]) for part in parts]
    if heads[1] != heads[2] or (heads[0] and not all(heads)):
        return None

    batch = torch.broadcast_shapes(*(part.shape[:-3] for part in parts))
    for index, part in enumerate(parts):
        is_short = any(
            _is_one(a) and not _is_one(b) for a, b in zip(part.shape, batch, strict=False)
        )
        if is_short and (index < 3 or rank > 4):
            part = part.expand(*batch, -1, -1, -1)
        parts[index] = part.flatten(0, -4)
    q, k, v = (part.transpose(1, 2) for part in parts[:3])
    y = _attend(q, k, v, parts[3:], scale, bool(is_causal)).transpose(1, 2)
    if rank < 4:
        return y[tuple(0 if axis is None else axis for axis in new_axes)]
    return y if rank == 4 else y.unflatten(0, batch)


ATTENTION: Interceptors = {torch._C._nn.scaled_dot_product_attention: _scaled_dot_product}


def _attend(
    q: Tensor, k: Tensor, v: Tensor, masks: Sequence[Tensor], scale: float | None, causal: bool
) -> Tensor:
    seen = [mask for mask in masks if mask.dtype == torch.bool]
    added = [mask.to(q.dtype) for mask in masks if mask.dtype != torch.bool]
    return attention(
        q,
        k,
        v,
        reduce(torch.logical_and, seen) if seen else None,
        reduce(torch.add, added) if added else None,
        scale=scale,
        causal=causal,
        align_end=False,
    )


def attention_patches(module: nn.Module) -> Iterator[Patch]:
    # nn.TransformerEncoder reads a mask's values to see if it is causal, which cannot be traced.
    yield Patch(nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal)
    helpers = (F.multi_head_attention_forward, F.scaled_dot_product_attention, F.softmax)
    if not all(map(_is_pytorchs_own, (nn.MultiheadAttention.forward, *helpers))):
        return
    for layer in module.modules():
        if isinstance(layer, nn.MultiheadAttention) and layer.out_proj.weight.dtype in _TYPES:
            is_stock = getattr(layer.forward, "__func__", None) is nn.MultiheadAttention.forward
            if is_stock and layer.bias_k is None and not layer.add_zero_attn:
                yield Patch(layer, "forward", partial(_multihead, layer))


def _is_pytorchs_own(function: object) -> bool:
    """Libraries change attention by assigning their own functions to PyTorch's names."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__")).startswith("torch.")
    return isinstance(function, BuiltinFunctionType)


def _is_said_to_be_causal(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    return is_causal is True


def _multihead(
    layer: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    def batch_first(x: Tensor) -> Tensor:
        return x[None] if x.dim() == 2 else x if layer.batch_first else x.transpose(0, 1)

    projected = _project(layer, query, key, value)
    q, k, v = (batch_first(x).unflatten(-1, (layer.num_heads, layer.head_dim)) for x in projected)
    masks = []
    if key_padding_mask is not None:
        masks.append(torch.atleast_2d(key_padding_mask)[:, None, None])
    # PyTorch believes the hint only in this case. Otherwise it applies the mask, causal or not.
    is_causal = is_causal and key_padding_mask is None and not need_weights
    if attn_mask is not None and not is_causal:
        per_head = attn_mask.dim() == 3
        masks.append(
            attn_mask.unflatten(0, (-1, layer.num_heads)) if per_head else attn_mask[None, None]
        )
    masks = [~mask if mask.dtype == torch.bool else mask for mask in masks]
    y = _attend(q, k, v, masks, None, is_causal).flatten(-2)
    y = F.linear(y, layer.out_proj.weight, layer.out_proj.bias)

    # The weights are asked for by default and seldom used. Unused, they drop out of the graph.
    weights = None
    if need_weights:
        _, weights = nn.MultiheadAttention.forward(
            layer, query, key, value, key_padding_mask, True, attn_mask, average_attn_weights
        )
    return y[0] if query.dim() == 2 else batch_first(y), weights


def _project(layer: nn.MultiheadAttention, *inputs: Tensor) -> Sequence[Tensor]:
    packed: Tensor | None = layer.in_proj_weight
    bias: Tensor | None = layer.in_proj_bias
    if packed is not None and inputs[0] is inputs[1] is inputs[2]:
        return F.linear(inputs[0], packed, bias).chunk(3, dim=-1)
    separate = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)
    thirds = [slice(i * layer.embed_dim, (i + 1) * layer.embed_dim) for i in range(3)]
    return [
        F.linear(x, own if packed is None else packed[rows], None if bias is None else bias[rows])
        for x, own, rows in zip(inputs, separate, thirds, strict=True)
    ]
