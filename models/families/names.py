"""Rows of the tables of names that several families have in common."""

from ssmrt.models.checkpoint.weights import Names, PerExpert
from ssmrt.models.config import Mamba1Config, Mamba2Config, Mamba3Config


def mamba_names(stored: str, config: Mamba1Config | Mamba2Config | Mamba3Config) -> dict[str, str]:
    """For a mixer stored under `stored`. Most of its names are ours too."""
    names = {"mamba": stored, "mamba.A": f"{stored}.A_log"}
    if isinstance(config, Mamba1Config):
        names["mamba.dt_bias"] = f"{stored}.dt_proj.bias"
    if isinstance(config, Mamba3Config):
        names["mamba.norm_weight"] = f"{stored}.norm.weight"
    return names


def attention_names(stored: str) -> dict[str, str]:
    return {"attention": stored, "attention.out_proj": f"{stored}.o_proj"}


def expert_names(
    stored: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> Names:
    """For gated experts under `stored`, one by one or stacked."""
    gate, up, down = (f"{stored}.{{e}}.{part}.weight" for part in (gate, up, down))
    return {
        "experts.w_in": (PerExpert((gate, up)), f"{stored}.gate_up_proj"),
        "experts.w_out": (PerExpert((down,)), f"{stored}.down_proj"),
    }


LLAMA_NAMES = {
    "norm": "input_layernorm",
    **attention_names("self_attn"),
    "mlp_norm": "post_attention_layernorm",
    "mlp": "mlp",
}
# The layer that Jamba introduced, and Bamba and Falcon-H1 took over.
TWO_BRANCH_NAMES = {
    "norm": "input_layernorm",
    **attention_names("self_attn"),
    "mlp_norm": "pre_ff_layernorm",
    "mlp": "feed_forward",
}
