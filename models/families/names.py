"""Rows of the tables of names that several families have in common."""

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


# The layer that Jamba introduced, and Bamba and Falcon-H1 took over.
TWO_BRANCH_NAMES = {
    "norm": "input_layernorm",
    **attention_names("self_attn"),
    "mlp_norm": "pre_ff_layernorm",
    "mlp": "feed_forward",
}
