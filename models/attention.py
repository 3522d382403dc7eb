"""The attention layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.custom_ops import attention, cached_attention, rotary_embedding
from ssmrt.models.config import AttentionConfig, RotaryConfig
from ssmrt.models.layers import CausalConv, Linear, Norm, join_heads, split_heads
from ssmrt.models.states import PAGE_SIZE, Packing, States, StateSpec

_NO_ROTARY = RotaryConfig(frequencies=())


class Attention(nn.Module):
    frequencies: Tensor | None

    def __init__(
        self, d_in: int, d_model: int, config: AttentionConfig, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.config = config
        d_q, d_kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.widths = [d_q, d_kv, d_kv]
        if config.fused:
            self.in_proj = Linear(d_in, sum(self.widths) + 2 * config.d_mlp, dtype, config.in_bias)
        else:
            self.q_proj, self.k_proj, self.v_proj = (
                Linear(d_in, width, dtype, config.in_bias, config.adapter_rank)
                for width in (2 * d_q if config.gated else d_q, d_kv, d_kv)
            )
        self.q_norm, self.k_norm = _qk_norm(config, config.heads), _qk_norm(config, config.kv_heads)
        self.conv1d = None
        if config.d_conv:
            self.conv1d = CausalConv(sum(self.widths), config.d_conv, True, "none")
        self.out_proj = Linear(d_q + config.d_mlp, d_model, dtype, config.out_bias)
        frequencies = None
        if config.rotary:
            frequencies = torch.tensor(config.rotary.frequencies, dtype=torch.float32, device="cpu")
        self.register_buffer("frequencies", frequencies)

    def state_specs(self) -> list[StateSpec]:
        page = (self.config.kv_heads, PAGE_SIZE, self.config.head_dim)
        dtype = self.out_proj.weight.dtype
        pools = [StateSpec(kind, page, dtype, paged=True) for kind in ("key", "value")]
        return pools if self.conv1d is None else [self.conv1d.state_spec("qkv_conv"), *pools]

    def forward(self, u: Tensor, packing: Packing, past: States) -> tuple[Tensor, States]:
        """u: (batch, length, d_in) or packed (tokens, d_in)."""
        config = self.config
        present: dict[str, Tensor] = {}
        if config.fused:
            qkv = self.in_proj(u)
            if config.d_mlp:
                qkv, up, gate = qkv.split([sum(self.widths), config.d_mlp, config.d_mlp], -1)
            if self.conv1d is not None:
                qkv, present["qkv_conv"] = self.conv1d(qkv, packing, past.get("qkv_conv"))
            q, k, v = qkv.split(self.widths, -1)
        else:
            q, k, v = self.q_proj(u), self.k_proj(u), self.v_proj(u)
        if config.gated:
            q, output_gate = q.split([self.widths[0]] * 2, -1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q = split_heads(q, config.heads, config.head_dim)
        k, v = (split_heads(x, config.kv_heads, config.head_dim) for x in (k, v))
        if packing.offsets is None:
            y = self._attend_dense(q, k, v)
        else:
            y, present["key"], present["value"] = self._attend_cached(q, k, v, packing, past)
        y = join_heads(y)
        if config.gated:
            y = output_gate.sigmoid() * y
        if config.d_mlp:
            y = torch.cat([y, up * F.silu(gate)], -1)
        return self.out_proj(y), present

    def _attend_dense(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rotary = self.config.rotary
        if rotary and self.frequencies is not None:
            positions = torch.arange(q.shape[1], device=q.device)
            q, k = (
                rotary_embedding(
                    x,
                    positions,
                    self.frequencies,
                    interleaved=rotary.interleaved,
                    scale=rotary.scale,
                )
                for x in (q, k)
            )
        if self.training and q.requires_grad:
            # The op's backward pass holds the scores of every pair of tokens, and torch's does not.
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            y = F.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=self.config.scale, enable_gqa=True
            )
            return y.transpose(1, 2)
        return attention(q, k, v, scale=self.config.scale, causal=True)

    def _attend_cached(
        self, q: Tensor, k: Tensor, v: Tensor, packing: Packing, past: States
    ) -> tuple[Tensor, Tensor, Tensor]:
        offsets, _, past_lengths, block_table = packing
        if offsets is None or past_lengths is None or block_table is None:
            raise ValueError("packed attention needs offsets, past_lengths and block_table")
        rotary = self.config.rotary or _NO_ROTARY
        return cached_attention(
            q,
            k,
            v,
            past["key"],
            past["value"],
            offsets,
            past_lengths,
            block_table,
            self.frequencies,
            scale=self.config.scale,
            interleaved=rotary.interleaved,
            rotary_scale=rotary.scale,
        )


def _qk_norm(config: AttentionConfig, heads: int) -> Norm | None:
    if config.qk_norm is None:
        return None
    if config.qk_norm_per_head:
        return Norm(config.head_dim, config.qk_norm, heads)
    return Norm(heads * config.head_dim, config.qk_norm)
