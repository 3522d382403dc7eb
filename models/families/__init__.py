"""The checkpoint families. Each is one function, from its config to ours and a table of names."""

from collections.abc import Callable, Collection

from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.weights import Layout
from ssmrt.models.config import ModelConfig
from ssmrt.models.families.bamba import bamba
from ssmrt.models.families.falcon_h1 import falcon_h1
from ssmrt.models.families.granitemoehybrid import granitemoehybrid
from ssmrt.models.families.jamba import jamba
from ssmrt.models.families.lfm2 import lfm2, lfm2_moe
from ssmrt.models.families.llama import llama, mistral, qwen2, qwen3
from ssmrt.models.families.mamba import falcon_mamba, mamba, mamba2
from ssmrt.models.families.mamba_ssm import mamba_ssm
from ssmrt.models.families.nemotron_h import nemotron_h
from ssmrt.models.families.olmo_hybrid import olmo_hybrid
from ssmrt.models.families.qwen3_5 import qwen3_5, qwen3_5_moe, qwen3_next
from ssmrt.models.families.zamba2 import zamba2

__all__ = ["find_family", "is_mamba_ssm", "names_a_family"]

# The second argument holds the names of the stored tensors.
Family = Callable[[Settings, Collection[str]], tuple[ModelConfig, Layout]]

_BY_MODEL_TYPE: dict[str, Family] = {
    "bamba": bamba,
    "falcon_h1": falcon_h1,
    "falcon_mamba": falcon_mamba,
    "granitemoehybrid": granitemoehybrid,
    "jamba": jamba,
    "lfm2": lfm2,
    "lfm2_moe": lfm2_moe,
    "llama": llama,
    "mamba": mamba,
    "mamba2": mamba2,
    "mistral": mistral,
    "nemotron_h": nemotron_h,
    "olmo_hybrid": olmo_hybrid,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_next": qwen3_next,
    "zamba2": zamba2,
}


def is_mamba_ssm(settings: Settings) -> bool:
    """mamba_ssm writes no model_type, but people add one to get a model past the hub's tools."""
    model_type = settings.values.get("model_type")
    if model_type not in (None, "mamba", "mamba2", "mamba3", "mamba_ssm"):
        return False
    if settings.has("d_model") and not settings.has("hidden_size"):
        return True
    return model_type is None and (settings.has("ssm_cfg") or not settings.has("hidden_size"))


def names_a_family(settings: Settings) -> bool:
    return is_mamba_ssm(settings) or str(settings.values.get("model_type")) in _BY_MODEL_TYPE


def find_family(settings: Settings) -> Family:
    if is_mamba_ssm(settings):
        return mamba_ssm
    model_type = settings.values.get("model_type")
    if not isinstance(model_type, str) or model_type not in _BY_MODEL_TYPE:
        settings.refuse(
            "model_type",
            f"the supported families are {', '.join(_BY_MODEL_TYPE)}, and mamba_ssm's own layout",
        )
    _refuse_other_models(settings, model_type)
    return _BY_MODEL_TYPE[model_type]


def _refuse_other_models(settings: Settings, model_type: str) -> None:
    """For a config that names a supported family and describes something else."""
    for key in ("per_layer_config", "kv_sharing_modes"):
        if settings.values.get(key):
            settings.refuse(key, "that option is not supported")
    # Published checkpoints carry a copy of their family's code, under the family's class name.
    code = settings.section("auto_map")
    own_class = str(code.values.get("AutoModelForCausalLM") or "").rpartition(".")[2]
    if own_class.lower() not in ("", f"{model_type.replace('_', '')}forcausallm"):
        code.refuse(
            "AutoModelForCausalLM",
            f"that class may differ from {model_type}, and ssmrt never runs a checkpoint's code. "
            "Remove auto_map if the two compute the same, or export the model as a module",
        )
