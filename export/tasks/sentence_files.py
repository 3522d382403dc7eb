"""What the files of sentence-transformers say about a model. That library itself is not needed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from torch import nn

from ssmrt.export.tasks.choice import MODULES_FILE
from ssmrt.export.tasks.pooling import Normalize, Pooler, Pooling, Truncate
from ssmrt.models import CheckpointError, read_json
from ssmrt.models.checkpoint.location import Location
from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.tensors import read_state_dict
from ssmrt.runtime.format.task import Activation, Similarity

_MODEL_FILE = "config_sentence_transformers.json"
_ENCODER_FILES = "sentence_*_config.json"
_AS_MODULE = "export the model as a module instead (ssmrt export file.py:function)"
_MODE_FLAGS: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS = {
    f"{layer.__module__}.{layer.__name__}": layer
    for layer in (nn.Tanh, nn.Identity, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}
_SCORE_ACTIVATIONS: dict[str, Activation] = {
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
    "torch.nn.modules.linear.Identity": "none",
}
_SIMILARITIES: dict[str, Similarity] = {name: name for name in get_args(Similarity)}
# These choose a path, a name or a layout. Any other that is set may change the result.
_ENCODER_KEYS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
    *("module_output_name", "unpad_inputs"),
)
_POOLED = "sentence_embedding"


@dataclass(frozen=True)
class SentenceFiles:
    pooler: Pooler | None
    """None for a cross-encoder."""
    settings: Settings
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    similarity: Similarity = "cosine"


def read_sentence_files(locations: Sequence[Location]) -> SentenceFiles | None:
    """Those of the first location that has them."""
    for location in locations:
        location.fetch([MODULES_FILE, _MODEL_FILE, _ENCODER_FILES])
        if (location.folder / MODULES_FILE).exists():
            return _read(location)
    return None


def score_activation(files: SentenceFiles | None, config: Settings) -> Activation:
    """What a cross-encoder applies to its logit. Three releases each put it in another place."""
    places = [
        *([(files.settings, "activation_fn")] if files else []),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    stated = (each.choice(key, among=_SCORE_ACTIVATIONS) for each, key in places if each.has(key))
    return next(stated, "sigmoid")


def _read(location: Location) -> SentenceFiles:
    folder = location.folder
    modules = _modules(folder / MODULES_FILE)
    location.fetch([f"{path}/*" for _, path in modules[1:] if path])
    model = _settings(folder, _MODEL_FILE)
    encoder = _settings(folder, min(folder.glob(_ENCODER_FILES), default=Path(_ENCODER_FILES)).name)
    _require_plain_encoder(encoder)
    stated = model.section("prompts").values
    prompts = {name: text for name, text in stated.items() if isinstance(text, str)}
    default = model.values.get("default_prompt_name")
    is_cross_encoder = encoder.values.get("transformer_task") == "sequence-classification"
    expected = ["Transformer"] if is_cross_encoder else ["Transformer", "Pooling"]
    if [kind for kind, _ in (modules if is_cross_encoder else modules[:2])] != expected:
        found = ", ".join(kind for kind, _ in modules)
        raise CheckpointError(
            f"{MODULES_FILE} lists {found:.200}, where {', '.join(expected)} should come first; "
            f"{_AS_MODULE}"
        )
    pooler = None
    if not is_cross_encoder:
        pooling = _settings(folder, f"{modules[1][1]}/config.json", required=True)
        if any(prompts.values()) and not pooling.flag("include_prompt", default=True):
            pooling.refuse("include_prompt", f"that is not supported with prompts, so {_AS_MODULE}")
        layers = [_layer(kind, folder, path) for kind, path in modules[2:] if kind != "Dropout"]
        if model.has("truncate_dim"):
            layers.append(Truncate(model.size("truncate_dim")))
        pooler = Pooler(_modes(pooling), layers)
    return SentenceFiles(
        pooler,
        model,
        encoder.size("max_seq_length") if encoder.has("max_seq_length") else None,
        encoder.flag("do_lower_case", default=False),
        prompts,
        default if isinstance(default, str) and default in prompts else None,
        model.choice("similarity_fn_name", among=_SIMILARITIES, default="cosine"),
    )


def _modules(path: Path) -> list[tuple[str, str]]:
    """The class and the folder of each. A class of another package keeps its whole name."""
    try:
        listed = [(str(m["type"]), str(m["path"])) for m in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise CheckpointError(f"{path} is not a list of modules; download it again") from None
    if any(Path(folder).anchor or ".." in Path(folder).parts for _, folder in listed):
        raise CheckpointError(f"{path} names a folder outside its own; keep the modules beside it")
    return [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder)
        for kind, folder in listed
    ]


def _settings(folder: Path, name: str, *, required: bool = False) -> Settings:
    path = folder / name
    return Settings(read_json(path) if required or path.exists() else {}, file=name)


def _require_plain_encoder(encoder: Settings) -> None:
    for key, value in encoder.values.items():
        if value and key not in _ENCODER_KEYS:
            encoder.refuse(key, f"that is not supported, so remove it or {_AS_MODULE}")
    tasks = dict.fromkeys(("feature-extraction", "sequence-classification"))
    encoder.choice("transformer_task", among=tasks, default="feature-extraction")
    kinds = encoder.section("modality_config")
    output = kinds.section("text").values.get("method_output_name", "logits")
    if kinds.values.keys() - {"text"} or output not in ("last_hidden_state", "logits"):
        encoder.refuse("modality_config", f"only plain text is supported, so {_AS_MODULE}")


def _modes(pooling: Settings) -> list[Pooling]:
    known: dict[str, Pooling] = {mode: mode for mode in get_args(Pooling)}
    if isinstance(pooling.values.get("pooling_mode"), str):
        return [pooling.choice("pooling_mode", among=known)]
    flagged = [mode for key, mode in _MODE_FLAGS.items() if pooling.flag(key, default=False)]
    return pooling.layer_kinds("pooling_mode", among=known) or flagged or ["mean"]


def _layer(kind: str, folder: Path, path: str) -> nn.Module:
    if kind not in ("Normalize", "Dense", "LayerNorm"):
        raise CheckpointError(
            f"{MODULES_FILE} lists {kind:.80}, which is not supported; {_AS_MODULE}"
        )
    settings = _settings(folder, f"{path}/config.json" if path else "-")
    for key in ("module_input_name", "module_output_name"):
        settings.choice(key, among={_POOLED: None}, default=_POOLED)
    if kind == "Normalize":
        return Normalize()
    layer = nn.Sequential()
    if kind == "LayerNorm":
        layer.add_module("norm", nn.LayerNorm(settings.size("dimension")))
    else:
        if settings.flag("use_residual", default=False):
            settings.refuse("use_residual", f"that is not supported, so {_AS_MODULE}")
        sizes = settings.size("in_features"), settings.size("out_features")
        layer.add_module("linear", nn.Linear(*sizes, bias=settings.flag("bias", default=True)))
        tanh = next(iter(_DENSE_ACTIVATIONS))
        layer.append(
            settings.choice("activation_function", among=_DENSE_ACTIVATIONS, default=tanh)()
        )
    try:
        layer.load_state_dict(read_state_dict(folder / path))
    except RuntimeError:
        raise CheckpointError(
            f"the weights in {folder / path} do not fit its config.json; download them again"
        ) from None
    return layer
