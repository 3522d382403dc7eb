"""For each op, the axes along which it never mixes one slice of an input with another.

An op that is not listed is taken to mix everything, which is always safe.
"""

import re
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch.fx import Node

from ssmrt.custom_ops import OPS
from ssmrt.export.analysis.calls import op_name, value_of

OUR_OPS = {op.name: op for op in OPS.values()}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Beyond those that PyTorch tags as pointwise. Some move or repeat elements, but mix none.
_ELEMENTWISE = _names(
    "_conj _prelu_kernel _to_copy alias broadcast_to complex conj contiguous convert_element_type "
    "copy detach divide dropout eq expand fill floor_divide greater greater_equal hardswish "
    "isclose less less_equal lift_fresh_copy log_sigmoid mH mT masked_fill mul multiply ne permute "
    "polar prelu resolve_conj resolve_neg special_erf special_erfc special_expm1 special_sinc "
    "stack subtract t transpose true_divide type_as view_as_complex view_as_real where"
)
# These mix the axes that their `dim` or `dims` argument names, or all if it names none.
_ALONG_DIM = _names(
    "_fft_c2c _fft_c2r _fft_r2c _log_softmax _softmax all amax amin any argmax argmin cat chunk "
    "concat concatenate cummax cummin cumprod cumsum flip gather glu index_select kthvalue "
    "linalg_cross linalg_vector_norm log_softmax logcumsumexp logsumexp max mean median min "
    "narrow prod roll scatter scatter_add scatter_reduce select select_scatter slice "
    "slice_scatter softmax sort special_log_softmax special_softmax split split_with_sizes std "
    "sum topk unbind unfold unsafe_split var var_mean"
)
# These mix so many of the last axes of their first input.
_TRAILING = {"linear": 1, "stft": 1, "tril": 2, "triu": 2, "im2col": 3, "col2im": 2}
_TRAILING |= {"pixel_shuffle": 3, "pixel_unshuffle": 3, "_linalg_det": 2, "linalg_det": 2}
SPATIAL = re.compile(r"_?(?:\w+_pool|upsample_\w+?|re(?:flec|plica)tion_pad)(\d)d\w*")
_BATCHED = _names("grid_sampler grid_sampler_2d group_norm native_group_norm")
CONVOLUTIONS = _names("conv1d conv2d conv3d convolution depthwise_conv")
# The left and right factors of matrix products.
_FACTORS = {"matmul": ("self", "other"), "mv": ("self", "vec"), "addmm": ("mat1", "mat2")}
_FACTORS |= {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "baddbmm": ("batch1", "batch2")}


def separate_axes(node: Node, args: Mapping[str, Any], name: str, operand: Node) -> Container[int]:
    """The axes of `operand`, the argument `name` of `node` or an item of it."""
    op, rank = op_name(node), value_of(operand).dim()
    every, is_first = set(range(rank)), name == next(iter(args))

    def all_but(*axes: int) -> set[int]:
        return every - {axis % rank for axis in axes}

    if op in OUR_OPS:
        return _separate_in_our_op(op, args, name, rank)
    if op in _ELEMENTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return every
    if (op, name) in (("embedding", "indices"), ("index_select", "index"), ("gather", "index")):
        return every
    if op in _ALONG_DIM:
        dims = next((args[key] for key in ("dim", "dims", "dimension") if key in args), None)
        return all_but(dims) if isinstance(dims, int) else all_but(*dims or every)
    if op in _FACTORS:
        left, right = _FACTORS[op]
        return {left: all_but(-1), right: all_but(-2 if rank > 1 else -1)}.get(name, every)
    if op == "einsum":
        return _separate_in_einsum(args, operand)
    if op in ("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"):
        has_queries = name in ("query", "attn_mask") and not args["is_causal"]
        return all_but(-1) if has_queries else all_but(-2, -1)
    if op in ("lstm", "gru"):
        return {"input": {0 if args.get("batch_first") else 1}, "hx": {1}}.get(name, ())
    if op == "recurrence":  # a parallel scan, with time first
        return every if name == "start" else all_but(0)
    if "batch_norm" in op:  # in training mode it is an instance norm, with the batch as channels
        return {1} if args.get("training") and is_first else every
    if op in _BATCHED:
        return {0} if name in ("input", "grid") else ()
    if not is_first:
        return ()
    if op in ("layer_norm", "native_layer_norm", "rms_norm"):
        return range(rank - len(args["normalized_shape"]))
    if op in ("pad", "constant_pad_nd"):
        return all_but(*(-1 - index // 2 for index, pad in enumerate(args["pad"]) if pad != 0))
    if op in CONVOLUTIONS:
        return range(rank - value_of(args["weight"]).dim() + 1)
    if spatial := SPATIAL.fullmatch(op):
        return range(rank - int(spatial[1]))
    if op == "instance_norm":
        return {0}
    return range(rank - _TRAILING.get(op, rank))


def _separate_in_our_op(op: str, args: Mapping[str, Any], name: str, rank: int) -> Container[int]:
    declared = OUR_OPS[op]
    if args.get("offsets") is not None:
        return ()
    if op == "attention":
        queries = {"q": 1, "mask": 2, "bias": 2}.get(name, 0)
        return {0} if args["causal"] or args["window"] else {0, queries}
    if op in ("depthwise_conv", "directional_conv1d", "directional_scan") or declared.states:
        return {0} if name in ("x", *declared.row_axes, *declared.states) else ()
    if name == "ids":
        return range(rank)
    return range(rank - 1) if name in ("x", "residual", "gate", "router_logits") else ()


def _separate_in_einsum(args: Mapping[str, Any], operand: Node) -> set[int]:
    inputs, arrow, kept = args["equation"].replace(" ", "").partition("->")
    if not arrow:
        kept = "." + "".join(label for label in inputs if inputs.count(label) == 1)
    rank = value_of(operand).dim()
    axes = set(range(rank))
    for labels, tensor in zip(inputs.split(","), args["tensors"], strict=True):
        if tensor is operand:
            labels = labels.replace("...", "." * (rank - len(labels) + 3))
            axes &= {
                axis
                for axis, label in enumerate(labels)
                if label in kept and (label == "." or labels.count(label) == 1)
            }
    return axes


def is_repetition(op: str, args: Mapping[str, Any]) -> bool:
    """Whether the op turns each element into a run of its own, as upsampling does."""
    is_interleaved = op == "repeat_interleave" and isinstance(args.get("repeats"), int)
    is_upsampling = "upsample_nearest" in op or op == "pixel_shuffle"
    return is_upsampling or (is_interleaved and args["dim"] is not None)
