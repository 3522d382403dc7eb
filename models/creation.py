"""Language models to train: new ones, and those that were loaded."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ssmrt.models import initialisation
from ssmrt.models.attention import Attention
from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.errors import CheckpointError
from ssmrt.models.families.mamba_ssm import mamba_ssm
from ssmrt.models.gated_delta_net import GatedDeltaNet
from ssmrt.models.language_model import LanguageModel
from ssmrt.models.layers import CausalConv, Linear, Norm
from ssmrt.models.mamba1 import Mamba1
from ssmrt.models.mamba2 import Mamba2
from ssmrt.models.mamba3 import Mamba3
from ssmrt.models.mlp import MLP

# The fields of mamba_ssm's MambaConfig, which takes no others.
CONFIG_KEYS = (
    *("d_model", "d_intermediate", "n_layer", "vocab_size", "ssm_cfg", "attn_layer_idx"),
    *("attn_cfg", "rms_norm", "residual_in_fp32", "fused_add_norm", "pad_vocab_size_multiple"),
    "tie_embeddings",
)


def create(config: Mapping[str, object]) -> LanguageModel:
    """A new fp32 model, ready to train, with weights initialised as in mamba_ssm.

    Args:
        config: what mamba_ssm's config.json holds, with the same defaults.

    Raises:
        CheckpointError: the config is inconsistent or not supported.
    """
    try:
        settings = Settings(json.loads(json.dumps(dict(config))))
    except TypeError as error:
        raise CheckpointError(f"the config must be plain JSON data: {error}") from error
    settings.refuse_unknown(CONFIG_KEYS)
    model = LanguageModel(mamba_ssm(settings, ())[0])
    model.settings = settings
    _init_layers(model)
    for module in model.modules():
        if isinstance(module, Mamba1 | Mamba2 | Mamba3):
            _init_mixer(module, settings.section("ssm_cfg"))
    return make_trainable(model)


def make_trainable(model: LanguageModel) -> LanguageModel:
    """Turn on gradients and training mode, in place.

    A layer's fixed decay rate `A` is then trained as the logarithm of -A, so it stays negative.
    """
    for module in list(model.modules()):
        has_A = isinstance(module, Mamba1 | Mamba2 | GatedDeltaNet)
        if has_A and not parametrize.is_parametrized(module, "A"):
            parametrize.register_parametrization(module, "A", _NegativeExponential())
    return model.requires_grad_().train()


class _NegativeExponential(nn.Module):
    def forward(self, A_log: Tensor) -> Tensor:
        return -A_log.exp()

    def right_inverse(self, A: Tensor) -> Tensor:
        return (-A).log()


def _init_layers(model: LanguageModel) -> None:
    nn.init.normal_(model.embedding, std=initialisation.EMBEDDING_STD)
    for module in model.modules():
        if isinstance(module, Linear | CausalConv):
            fan_in = module.weight.shape[1]
            initialisation.draw_uniform(module.weight, fan_in)
            if module.bias is not None and isinstance(module, CausalConv):
                initialisation.draw_uniform(module.bias, fan_in)
        if isinstance(module, Norm) and module.weight is not None:
            module.weight.fill_(1)
        if isinstance(module, Linear | Norm) and module.bias is not None:
            module.bias.zero_()
    branches = [
        module.down_proj if isinstance(module, MLP) else module.out_proj
        for module in model.modules()
        if isinstance(module, Mamba1 | Mamba2 | Mamba3 | Attention | MLP)
    ]
    # Upstream's backbone counts the MLPs too, but its language model then initialises these again.
    for projection in branches:
        initialisation.draw_residual_projection(projection.weight, len(model.blocks))


def _init_mixer(mixer: Mamba1 | Mamba2 | Mamba3, options: Settings) -> None:
    low = options.number("dt_min", default=0.001, positive=True)
    high = options.number("dt_max", default=0.1, positive=True)
    floor = options.number("dt_init_floor", default=1e-4)
    uniform = torch.rand_like(mixer.dt_bias)
    mixer.dt_bias.copy_(initialisation.dt_bias_from(uniform, low, high, floor))
    mixer.D.fill_(1)
    if isinstance(mixer, Mamba1):
        kinds = {"random": False, "constant": True}
        constant = options.choice("dt_init", among=kinds, default="random")
        scale = options.number("dt_scale", default=1.0)
        initialisation.draw_dt_projection(mixer.dt_proj.weight, scale, constant)
        d_inner, d_state = mixer.A.shape
        mixer.A.copy_(-initialisation.mamba1_rates(d_inner, d_state, mixer.A.device))
    elif isinstance(mixer, Mamba2):
        if options.has("conv_init"):
            bound = options.number("conv_init", default=0.0)
            mixer.conv1d.weight.uniform_(-bound, bound)
        mixer.A.uniform_(*_rate_range(options)).neg_()
    else:
        weights = (mixer.B_bias, mixer.C_bias, mixer.norm_weight)
        mimo = (mixer.mimo_x, mixer.mimo_z, mixer.mimo_o)
        values = (1, 1, 1, *initialisation.mimo_values(mixer.rank))
        for weight, value in zip((*weights, *mimo), values, strict=True):
            if weight is not None:
                weight.fill_(value)


def _rate_range(options: Settings) -> tuple[float, float]:
    low, high = options.limits("A_init_range") if options.has("A_init_range") else (1.0, 16.0)
    if not 0 < low <= high < torch.inf:
        options.refuse("A_init_range", "it must be two positive, finite numbers in rising order")
    return low, high
