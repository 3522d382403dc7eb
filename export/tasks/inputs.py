"""The inputs of a transformers model: an example, its free sizes, and what prepares them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ssmrt.export.checkpoint.tokenizer import ExportedTokenizer, own_tokenizer
from ssmrt.export.errors import ExportError
from ssmrt.export.tasks.choice import is_timm
from ssmrt.export.tasks.loading import Loaded
from ssmrt.export.tasks.preprocessing import (
    audio_features,
    audio_preprocessing,
    image_preprocessing,
    load_processor,
)
from ssmrt.export.tasks.sentence_files import SentenceFiles
from ssmrt.export.tasks.timm_models import timm_preprocessing
from ssmrt.export.tasks.tokenizing import prove_encoder, tokenizer_source
from ssmrt.models.checkpoint.location import Location
from ssmrt.runtime.format.task import MASK, TOKEN_TYPES, ImageInput, Preprocessing, TextInput

_BATCH, _LENGTH = 2, 7
_MAX_TOKENS = 8192  # for a model that states no limit
_UNSTATED = 1 << 24  # transformers then gives a tokenizer's limit as 1e30
_AUDIO_INPUTS = ("input_values", "input_features")


@dataclass(frozen=True)
class Inputs:
    example: Mapping[str, Tensor]
    axes: Mapping[str, Mapping[int, object]]
    """The free sizes of each."""
    preprocessing: Preprocessing | None = None
    tokenizer: str | None = None
    notes: tuple[str, ...] = ()

    def joined(self, other: "Inputs") -> "Inputs":
        """No one text, image or clip fills both, so the result takes only tensors."""
        note = "the model has inputs of several kinds, so it takes only tensors"
        return Inputs({**self.example, **other.example}, {**self.axes, **other.axes}, notes=(note,))


def describe_inputs(
    loaded: Loaded,
    locations: Sequence[Location],
    sentence: SentenceFiles | None,
    tokenizer: ExportedTokenizer | None,
    dtype: torch.dtype,
) -> Inputs:
    model, name = loaded.model, loaded.model.main_input_name
    takes = inspect.signature(model.forward).parameters
    if tokenizer is not None and name != "input_ids":
        raise ExportError("--tokenizer is for models that read text; leave it out")
    if name == "input_ids":
        inputs = _text(loaded, locations, sentence, tokenizer)
    elif name == "pixel_values":
        inputs = _images(loaded, locations, "batch")
    elif name in _AUDIO_INPUTS:
        inputs = _audio(loaded, locations, name)
    else:
        raise ExportError(
            f"a {type(model).__name__} takes {name}, for which ssmrt has no example; export it as "
            "a module, with one of yours (ssmrt export file.py:function)"
        )
    if "return_loss" in takes and "pixel_values" in takes and name == "input_ids":  # like CLIP
        inputs = inputs.joined(_images(loaded, locations, "images"))
    if "decoder_input_ids" in takes and not type(model).__name__.endswith("Classification"):
        ids = {"decoder_input_ids": torch.arange(_BATCH * 5).reshape(_BATCH, 5)}
        inputs = inputs.joined(Inputs(ids, {"decoder_input_ids": {0: "batch", 1: "decoded"}}))
    example = {k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.example.items()}
    return replace(inputs, example=example)


def _text(
    loaded: Loaded,
    locations: Sequence[Location],
    sentence: SentenceFiles | None,
    tokenizer: ExportedTokenizer | None,
) -> Inputs:
    model, values = loaded.model, loaded.settings.values
    tower = getattr(model, "text_model", model)
    vocabulary = len(tower.get_input_embeddings().weight)
    config = model.config.get_text_config() if hasattr(model, "config") else None
    tokenizer = tokenizer or own_tokenizer(locations, vocabulary)
    reference: Any = tokenizer and tokenizer.reference
    notes = (
        tokenizer.notes
        if tokenizer
        else (
            "the checkpoint has no tokenizer, so inputs must be token ids; name one as --tokenizer",
        )
    )
    if tokenizer is not None:
        prove_encoder(tokenizer)
        known = tokenizer.runtime
        if any(token not in known.special_tokens for token in range(vocabulary, known.size)):
            raise ExportError(
                f"the tokenizer has {known.size} tokens and the model only {vocabulary}; name the "
                "one that the model was trained with as --tokenizer"
            )

    pads = (getattr(config, "pad_token_id", None), getattr(reference, "pad_token_id", None), 0)
    is_cross_encoder = "sentence_transformers" in values or any("sbert_ce" in key for key in values)
    spec = TextInput(
        max_tokens=_max_tokens(model, config, sentence, reference),
        truncate=sentence is not None or is_cross_encoder,
        truncation_side=reference.truncation_side if reference else "right",
        pad_token=next(pad for pad in pads if pad is not None and 0 <= pad < vocabulary),
        vocabulary=vocabulary,
        split_special_tokens=tokenizer is not None and tokenizer.options.split_special_tokens,
        prompts=sentence.prompts if sentence else {},
        default_prompt=sentence.default_prompt if sentence else None,
    )

    length = min(_LENGTH, spec.max_tokens)
    ids = torch.randint(vocabulary, (_BATCH, length), generator=torch.Generator().manual_seed(0))
    real = torch.arange(length) < torch.tensor([length, length - length // 3])[:, None]
    example = {"input_ids": ids.masked_fill(~real, spec.pad_token), MASK: real.long()}
    type_count = getattr(config, "type_vocab_size", 0)
    has_types = TOKEN_TYPES in reference.model_input_names if reference else type_count > 1
    if has_types:
        example[TOKEN_TYPES] = (real & (torch.arange(length) > 2) & (type_count > 1)).long()
    takes = inspect.signature(model.forward).parameters
    example = {name: tensor for name, tensor in example.items() if name in takes}
    lower_case = sentence is not None and sentence.lower_case
    source = tokenizer_source(tokenizer, lower_case=lower_case) if tokenizer else None
    axes = {name: {0: "batch", 1: "length"} for name in example}
    return Inputs(example, axes, spec, source, notes)


def _max_tokens(model: Any, config: Any, sentence: SentenceFiles | None, tokenizer: Any) -> int:
    """sentence-transformers' `max_seq_length` holds even past the config's number of positions,
    which rotary and relative positions can exceed. A table of positions ends there."""
    count: int | None = getattr(config, "max_position_embeddings", None)
    tables = [
        table
        for name, table in model.named_modules()
        if isinstance(table, nn.Embedding) and name.endswith("position_embeddings")
    ]
    if count and tables and tables[0].padding_idx is not None:
        count -= tables[0].padding_idx + 1  # RoBERTa's positions start after its padding token's id
    if sentence and sentence.max_tokens:
        limits = [sentence.max_tokens, count if tables else None]
    else:
        limits = [getattr(tokenizer, "model_max_length", None), count]
    return int(min((n for n in limits if n and 0 < n < _UNSTATED), default=_MAX_TOKENS))


def _images(loaded: Loaded, locations: Sequence[Location], batch: str) -> Inputs:
    config = getattr(loaded.model.config, "vision_config", loaded.model.config)
    spec, reason = None, "the checkpoint has no processor for single RGB images"
    channels, size = getattr(config, "num_channels", 3), getattr(config, "image_size", None) or 224
    is_plain = batch == "batch" and channels == 3 and not hasattr(config, "num_frames")
    if is_timm(loaded.settings):
        spec, reason = timm_preprocessing(config.pretrained_cfg), "timm's transform is unusual"
        channels, *size = config.pretrained_cfg["input_size"]
    elif is_plain and (processor := load_processor(locations, config.model_type, images=True)):
        spec = image_preprocessing(processor)
        reason = f"{type(processor).__name__} does more than resize, crop and normalise"
    fixed = spec and _fixed_size(spec)
    size = fixed or (size if isinstance(size, Sequence) else (size, size))
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    random = torch.Generator().manual_seed(0)
    pixels = torch.randn(_BATCH, *frames, channels, *size, generator=random)
    free = {} if fixed or frames else dict.fromkeys((2, 3), torch.export.Dim.AUTO)
    notes = () if spec else (f"{reason}, so it takes only tensors",)
    return Inputs({"pixel_values": pixels}, {"pixel_values": {0: batch, **free}}, spec, None, notes)


def _fixed_size(spec: ImageInput) -> tuple[int, int] | None:
    return spec.crop or (spec.resize if isinstance(spec.resize, tuple) else None)


def _audio(loaded: Loaded, locations: Sequence[Location], name: str) -> Inputs:
    config, random = loaded.model.config, torch.Generator().manual_seed(0)
    if extractor := load_processor(locations, config.model_type, images=False):
        spec = audio_preprocessing(extractor, name)
        reason = f"ssmrt cannot compute the features of a {type(extractor).__name__}"
        shape, longer = (audio_features(extractor, name, s).shape for s in (0.5, 1.3))
    else:
        spec, reason = None, "the checkpoint has no preprocessor_config.json"
        shape, longer = _default_audio_shapes(config)
    pairs = enumerate(zip(shape, longer, strict=True), start=1)
    free = {axis: "length" for axis, (size, other) in pairs if size != other}
    notes = () if spec else (f"{reason}, so it takes only tensors",)
    example = {name: torch.randn(_BATCH, *shape, generator=random)}
    return Inputs(example, {name: {0: "batch", **free}}, spec, None, notes)


def _default_audio_shapes(config: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of a short clip and of a longer one."""
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):  # Whisper
        return ((config.num_mel_bins, 2 * config.max_source_positions),) * 2
    if hasattr(config, "time_stride"):  # AST
        return ((config.max_length, config.num_mel_bins),) * 2
    if width := getattr(config, "feature_projection_input_dim", None):  # w2v-BERT
        return (24, width), (48, width)
    return (8000,), (16000,)
