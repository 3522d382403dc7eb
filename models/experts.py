"""A mixture of experts."""

import torch
from torch import Tensor, nn

from ssmrt.custom_ops import moe
from ssmrt.models.config import ExpertsConfig
from ssmrt.models.layers import Linear, parameter, upcast


class Experts(nn.Module):
    def __init__(self, d_model: int, config: ExpertsConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        d_expert = config.d_latent or d_model
        d_hidden = 2 * config.width if config.gated else config.width
        self.router = Linear(d_model, config.count, torch.float32)
        self.score_bias = parameter(config.count) if config.score_bias else None
        self.w_in = parameter(config.count, d_hidden, d_expert, dtype=dtype)
        self.w_out = parameter(config.count, d_expert, config.width, dtype=dtype)
        if config.d_latent:
            self.to_latent = Linear(d_model, d_expert, dtype, config.latent_bias)
            self.from_latent = Linear(d_expert, d_model, dtype, config.latent_bias)
        self.shared = None
        if config.shared_width:  # the router of a single expert is that expert's gate
            alone = ExpertsConfig(
                count=1,
                top_k=1,
                width=config.shared_width,
                activation=config.activation,
                scoring="sigmoid",
            )
            self.shared = Experts(d_model, alone, dtype)

    def forward(self, u: Tensor) -> Tensor:
        config = self.config
        y: Tensor = moe(
            self.to_latent(u) if config.d_latent else u,
            self.router(upcast(u)),
            self.w_in,
            self.w_out,
            self.score_bias,
            top_k=config.top_k,
            scoring=config.scoring,
            normalize=config.normalize,
            scale=config.scale,
            groups=config.groups,
            top_groups=config.top_groups,
            activation=config.activation,
        )
        if config.d_latent:
            y = self.from_latent(y)
        return y if self.shared is None else torch.add(y, self.shared(u))
