"""mamba_ssm's language model, for code that builds on it.

To export a plain checkpoint, `export_checkpoint` is the better way: it writes the packed graph.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ssmrt.export.mamba_stand_ins.arguments import Device, Factory, refuse_keywords
from ssmrt.export.mamba_stand_ins.blocks import Block, GatedMLP, add_then_norm
from ssmrt.export.mamba_stand_ins.caches import InferenceParams
from ssmrt.export.mamba_stand_ins.generation import GenerationMixin
from ssmrt.export.mamba_stand_ins.initialisation import init_weights
from ssmrt.export.mamba_stand_ins.mamba1 import Mamba
from ssmrt.export.mamba_stand_ins.mamba2 import Mamba2
from ssmrt.export.mamba_stand_ins.mamba3 import Mamba3
from ssmrt.export.mamba_stand_ins.mha import MHA
from ssmrt.export.mamba_stand_ins.norms import RMSNorm
from ssmrt.models import locate, read_json
from ssmrt.models.checkpoint.tensors import read_state_dict

Options = dict[str, Any]
_DEFAULTS_1_0: Options = {
    "rms_norm": False,
    "residual_in_fp32": False,
    "pad_vocab_size_multiple": 1,
}
_MIXERS: dict[str, Callable[..., nn.Module]] = {"Mamba1": Mamba, "Mamba2": Mamba2, "Mamba3": Mamba3}


@dataclass
class MambaConfig:
    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: Options = field(default_factory=dict)
    attn_layer_idx: list[int] = field(default_factory=list)
    attn_cfg: Options = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


class CausalLMOutput(NamedTuple):
    logits: Tensor


def load_config_hf(model_name: str | os.PathLike[str]) -> Options:
    return read_json(locate(model_name, weights=False) / "config.json")


def load_state_dict_hf(
    model_name: str | os.PathLike[str], device: Device = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    weights = read_state_dict(locate(model_name))
    return {name: tensor.to(device, dtype, copy=True) for name, tensor in weights.items()}


def create_block(
    d_model: int,
    d_intermediate: int | Options | None = 0,
    ssm_cfg: Options | None = None,
    attn_layer_idx: list[int] | None = None,
    attn_cfg: Options | None = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: int | None = None,
    device: Device = None,
    dtype: torch.dtype | None = None,
) -> Block:
    if isinstance(d_intermediate, dict):  # 1.x had ssm_cfg in this place
        if ssm_cfg is not None:
            raise TypeError(
                "create_block takes version 1's arguments after ssm_cfg by keyword only"
            )
        ssm_cfg = d_intermediate
        d_intermediate = 0
    options, factory = dict(ssm_cfg or {}), Factory(device=device, dtype=dtype)
    layer = options.pop("layer", "Mamba1")
    if layer not in _MIXERS:
        raise ValueError(f"ssm_cfg's layer is {layer!r}; use one of {', '.join(_MIXERS)}")
    mixer = _MIXERS[layer]
    if layer_idx in (attn_layer_idx or []):
        mixer, options = MHA, attn_cfg or {}
    mlp = partial(GatedMLP, hidden_features=d_intermediate, **factory)
    block = Block(
        d_model,
        partial(mixer, layer_idx=layer_idx, **options, **factory),
        mlp if d_intermediate else nn.Identity,
        partial(_norm, rms_norm=rms_norm, eps=norm_epsilon, factory=factory),
        fused_add_norm,
        residual_in_fp32,
    )
    vars(block)["layer_idx"] = layer_idx
    return block


def _norm(width: int, rms_norm: bool, eps: float, factory: Factory) -> nn.Module:
    return RMSNorm(width, eps, **factory) if rms_norm else nn.LayerNorm(width, eps, **factory)


class MixerModel(nn.Module):
    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int = 0,
        vocab_size: int | None = None,
        ssm_cfg: Options | None = None,
        attn_layer_idx: list[int] | None = None,
        attn_cfg: Options | None = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: Options | None = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **unknown: object,
    ) -> None:
        super().__init__()
        refuse_keywords(self, unknown)
        if vocab_size is None:  # 1.x had it in the third place
            d_intermediate, vocab_size = 0, d_intermediate
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        factory = Factory(device=device, dtype=dtype)
        norms = norm_epsilon, rms_norm, residual_in_fp32, fused_add_norm
        self.embedding = nn.Embedding(vocab_size, d_model, **factory)
        self.layers = nn.ModuleList(
            create_block(
                d_model, d_intermediate, ssm_cfg, attn_layer_idx, attn_cfg, *norms, index, **factory
            )
            for index in range(n_layer)
        )
        self.norm_f = _norm(d_model, rms_norm, norm_epsilon, factory)
        options: Options = {
            "n_residuals_per_layer": 2 if d_intermediate else 1,
            **(initializer_cfg or {}),
        }
        self.apply(partial(init_weights, n_layer=n_layer, **options))

    def forward(
        self,
        input_ids: Tensor,
        inference_params: InferenceParams | None = None,
        **mixer_kwargs: object,
    ) -> Tensor:
        x, residual = self.embedding(input_ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, inference_params=inference_params, **mixer_kwargs)
        return add_then_norm(self.norm_f, x, residual, self.residual_in_fp32)[0]

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: object
    ) -> dict[int, object]:
        layers: list[Any] = list(self.layers)
        return {
            index: layer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)
            for index, layer in enumerate(layers)
        }


class MambaLMHeadModel(nn.Module, GenerationMixin):
    def __init__(
        self,
        config: MambaConfig | None = None,
        initializer_cfg: Options | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **settings: Any,  # version 1.0 took the config's fields as keywords
    ) -> None:
        super().__init__()
        if config is None:
            config = MambaConfig(**(_DEFAULTS_1_0 | settings))
        else:
            refuse_keywords(self, settings)
        self.config = config
        multiple = config.pad_vocab_size_multiple
        vocab_size = -(-config.vocab_size // multiple) * multiple
        self.backbone = MixerModel(
            config.d_model,
            config.n_layer,
            config.d_intermediate,
            vocab_size,
            config.ssm_cfg,
            config.attn_layer_idx,
            config.attn_cfg,
            rms_norm=config.rms_norm,
            initializer_cfg=initializer_cfg,
            fused_add_norm=config.fused_add_norm,
            residual_in_fp32=config.residual_in_fp32,
            device=device,
            dtype=dtype,
        )
        self.lm_head = nn.Linear(config.d_model, vocab_size, False, device, dtype)
        # As upstream does. This second draw does not count the MLPs among the residuals.
        self.apply(partial(init_weights, n_layer=config.n_layer, **(initializer_cfg or {})))
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: object,
    ) -> CausalLMOutput:
        x = self.backbone(input_ids, inference_params=inference_params, **mixer_kwargs)
        return CausalLMOutput(self.lm_head(x[:, -num_last_tokens:] if num_last_tokens else x))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: object
    ) -> dict[int, object]:
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name: str | os.PathLike[str],
        device: Device = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> Self:
        config = MambaConfig(**load_config_hf(pretrained_model_name))
        model = cls(config, device=device, dtype=dtype, **kwargs)
        weights = read_state_dict(locate(pretrained_model_name))
        if config.tie_embeddings and "backbone.embedding.weight" in weights:
            weights.setdefault("lm_head.weight", weights["backbone.embedding.weight"])
        model.load_state_dict(weights)
        return model

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), folder / "pytorch_model.bin")
        (folder / "config.json").write_text(json.dumps(asdict(self.config), indent=4))
