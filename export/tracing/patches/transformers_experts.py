"""The experts of transformers' mixtures, on the `MoE` op.

Their own code loops over the experts that were chosen, which cannot be traced.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ssmrt.custom_ops import moe
from ssmrt.export.tracing.patches.patch import Patch

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "ReLUSquaredActivation": "relu2"}
_VARIANTS = ("has_bias", "is_transposed", "has_post_expert_norm")


def experts_patches(module: nn.Module) -> Iterator[Patch]:
    library = sys.modules.get("transformers.integrations.moe")
    for part in module.modules() if library else ():
        if type(part).__module__.startswith("transformers.") and hasattr(part, "has_gate"):
            assert library is not None
            is_plain = getattr(type(part), "_apply_gate", None) is library._default_apply_gate
            is_plain = is_plain and not any(getattr(part, name, False) for name in _VARIANTS)
            activation = _ACTIVATIONS.get(type(getattr(part, "act_fn", None)).__name__)
            if is_plain and activation:
                yield Patch(part, "forward", partial(_experts, part, activation))
            else:  # this copies an expert's weights for each token
                yield Patch(part, "forward", partial(library.batched_mm_experts_forward, part))


def _experts(
    experts: Any,
    activation: str,
    hidden_states: Tensor,  # (tokens, width)
    top_k_index: Tensor,  # (tokens, top_k)
    top_k_weights: Tensor,  # like top_k_index
) -> Tensor:
    """The op does its own routing, so it is given logits whose softmax is the model's choice."""
    w_in = experts.gate_up_proj if experts.has_gate else experts.up_proj
    weights = top_k_weights.float().clamp(min=1e-30)
    is_chosen = top_k_index[..., None] == torch.arange(len(w_in))
    logits = torch.where(is_chosen, weights.log()[..., None], -1e4).amax(1)
    mixed = moe(
        hidden_states,
        logits,
        w_in,
        experts.down_proj,
        top_k=top_k_index.shape[-1],
        activation=activation,
    )
    return (mixed * weights.sum(-1, keepdim=True)).to(hidden_states.dtype)
