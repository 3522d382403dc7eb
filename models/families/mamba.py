"""transformers' pure Mamba models: mamba, falcon_mamba and mamba2."""

import math
from collections.abc import Collection

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout, layer_names
from ssmrt.models.config import (
    BlockConfig,
    Mamba1Config,
    Mamba2Config,
    ModelConfig,
    NormConfig,
)
from ssmrt.models.families.names import mamba_names
from ssmrt.models.families.shared_keys import (
    read_model,
    require_silu,
)


def mamba(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    return _mamba1(settings, selection_norm=None)


def falcon_mamba(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    eps = settings.number("mixer_rms_eps", default=1e-6)
    return _mamba1(settings, selection_norm=NormConfig(eps=eps, weighted=False))


def mamba2(settings: Settings, stored: Collection[str]) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("hidden_size", default=4096)
    bias = settings.flag("use_bias", default=False)
    mixer = Mamba2Config(
        heads=settings.size("num_heads", default=128),
        head_dim=settings.size("head_dim", default=64),
        d_state=settings.size("state_size", default=128),
        groups=settings.size("n_groups", default=8),
        d_conv=settings.size("conv_kernel", default=4),
        in_bias=bias,
        out_bias=bias,
        conv_bias=settings.flag("use_conv_bias", default=True),
        norm=NormConfig(eps=settings.number("layer_norm_epsilon", default=1e-5)),
        dt_limit=settings.limits("time_step_limit"),
    )
    return _stack(settings, d_model, mixer, layers=64, vocabulary=32768, tied=False)


def _mamba1(settings: Settings, selection_norm: NormConfig | None) -> tuple[ModelConfig, Layout]:
    d_model = settings.size("hidden_size", default=768)
    mixer = Mamba1Config(
        # A saved intermediate_size overrides expand, and published configs rely on that.
        d_inner=settings.size("intermediate_size", default=settings.expanded("expand", d_model)),
        d_state=settings.size("state_size", default=16),
        d_conv=settings.size("conv_kernel", default=4),
        dt_rank=settings.size_or_auto("time_step_rank", math.ceil(d_model / 16)),
        bias=settings.flag("use_bias", default=False),
        conv_bias=settings.flag("use_conv_bias", default=True),
        selection_norm=selection_norm,
    )
    return _stack(settings, d_model, mixer, layers=32, vocabulary=50280, tied=True)


def _stack(
    settings: Settings,
    d_model: int,
    mixer: Mamba1Config | Mamba2Config,
    *,
    layers: int,
    vocabulary: int,
    tied: bool,
) -> tuple[ModelConfig, Layout]:
    """The keyword arguments are the family's defaults."""
    require_silu(settings)
    layers = settings.layer_count("num_hidden_layers", "n_layer", default=layers)
    config = read_model(
        settings,
        [BlockConfig(mamba=mixer)] * layers,
        d_model=d_model,
        eps=settings.number("layer_norm_epsilon", default=1e-5),
        default_vocabulary=vocabulary,
        default_tied=tied,
    )
    names = layer_names(range(layers), {"norm": "norm", **mamba_names("mixer", mixer)})
    return config, Layout({"norm": "norm_f", **names})
