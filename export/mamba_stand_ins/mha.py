"""mamba_ssm's attention layer."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.custom_ops import attention, rotary_embedding
from ssmrt.export.mamba_stand_ins.arguments import Device, Factory, cast, refuse_keywords
from ssmrt.export.mamba_stand_ins.caches import InferenceParams, cache_of
from ssmrt.export.mamba_stand_ins.conv import convolve_cached
from ssmrt.export.mamba_stand_ins.initialisation import depthwise


class MHA(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        head_dim: int | None = None,
        mlp_dim: int = 0,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        d_conv: int = 0,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_interleaved: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **unknown: object,
    ) -> None:
        super().__init__()
        refuse_keywords(self, unknown)
        self.embed_dim, self.layer_idx, self.d_conv = embed_dim, layer_idx, d_conv
        self.num_heads, self.num_heads_kv = num_heads, num_heads_kv or num_heads
        self.head_dim, self.mlp_dim = head_dim or embed_dim // num_heads, -(-mlp_dim // 256) * 256
        self.softmax_scale, self.causal = softmax_scale, causal
        self.rotary_emb_dim, self.rotary_emb_base = rotary_emb_dim, rotary_emb_base
        self.rotary_emb_interleaved = rotary_emb_interleaved

        factory = Factory(device=device, dtype=dtype)
        d_qkv, d_out = sum(self._widths()), num_heads * self.head_dim + self.mlp_dim // 2
        self.in_proj = nn.Linear(embed_dim, d_qkv + self.mlp_dim, qkv_proj_bias, **factory)
        if d_conv:
            self.conv1d = depthwise(d_qkv, d_conv, True, factory)
        self.out_proj = nn.Linear(d_out, embed_dim, out_proj_bias, **factory)

    def forward(self, x: Tensor, inference_params: InferenceParams | None = None) -> Tensor:
        """x: (batch, length, embed_dim)."""
        params, (batch, length, _) = inference_params, x.shape
        kv_cache, conv_state, start = None, None, 0
        if params is not None:
            allocate = partial(
                self.allocate_inference_cache, params.max_batch_size, params.max_seqlen
            )
            kv_cache, conv_state = cache_of(params, self.layer_idx, allocate)
            rows = slice(params.batch_size_offset, params.batch_size_offset + batch)
            kv_cache, start = kv_cache[rows], params.seqlen_offset
            if conv_state is not None:
                conv_state = conv_state[rows] if start else conv_state[rows].zero_()

        qkv = self.in_proj(x)
        if self.mlp_dim:
            qkv, up, gate = qkv.split([sum(self._widths()), *[self.mlp_dim // 2] * 2], -1)
        if self.d_conv:
            qkv = convolve_cached(self.conv1d, qkv, None, conv_state)
        q, k, v = (m.unflatten(-1, (-1, self.head_dim)) for m in qkv.split(self._widths(), -1))
        if self.rotary_emb_dim:
            q, k = self._rotate(q, start), self._rotate(k, start)
        if kv_cache is not None:
            kv_cache[:, start : start + length] = torch.stack([k, v], 2)
            k, v = cast(kv_cache[:, : start + length], q.dtype).unbind(2)
        y = attention(q, k, v, scale=self.softmax_scale, causal=self.causal).flatten(-2)
        out: Tensor = self.out_proj(torch.cat([y, up * F.silu(gate)], -1) if self.mlp_dim else y)
        return out

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor | None]:
        zeros = partial(self.out_proj.weight.new_zeros, dtype=dtype)
        return (
            zeros((batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim)),
            zeros((batch_size, sum(self._widths()), self.d_conv)) if self.d_conv else None,
        )

    def _widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.num_heads, *[self.num_heads_kv] * 2)]

    def _rotate(self, u: Tensor, start: int) -> Tensor:
        evens = torch.arange(0, self.rotary_emb_dim, 2, dtype=torch.float32, device=u.device)
        frequencies = 1.0 / self.rotary_emb_base ** (evens / self.rotary_emb_dim)
        positions = torch.arange(start, start + u.shape[1], device=u.device)
        return rotary_embedding(u, positions, frequencies, interleaved=self.rotary_emb_interleaved)
