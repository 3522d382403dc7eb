"""The outputs of a transformers model that the graph keeps, and what they mean."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ssmrt.export.errors import ExportError, first_line
from ssmrt.export.module.preparation import for_inference
from ssmrt.export.tasks.inputs import Inputs
from ssmrt.export.tasks.loading import Loaded, missing_weights
from ssmrt.export.tasks.pooling import Pooler, Pooling, pool
from ssmrt.export.tasks.preprocessing import ctc_labels
from ssmrt.export.tasks.sentence_files import SentenceFiles, score_activation
from ssmrt.export.tracing.trace import quiet
from ssmrt.models.checkpoint.location import Location
from ssmrt.runtime.format.task import MASK, Activation, Kind, Task

HIDDEN, LOGITS = "last_hidden_state", "logits"

_LANGUAGE_HEADS = ("ForCausalLM", "LMHeadModel")
_KINDS: dict[str, Kind] = {
    "ForSequenceClassification": "classification",
    "ForImageClassification": "classification",
    "ForImageClassificationWithTeacher": "classification",
    "ForAudioClassification": "classification",
    "ForTokenClassification": "token_classification",
    "ForCTC": "transcription",
    **dict.fromkeys(("Model", "WithProjection", "ForXVector", "ForMaskedLM"), "embedding"),
    **dict.fromkeys(_LANGUAGE_HEADS, "embedding"),
}
# A model's own vector for the whole input, best first.
_VECTORS = ("text_embeds", "image_embeds", "embeddings")
_MAIN_INPUTS = {"input_ids", "pixel_values", "input_values", "input_features"}
_END_TOKEN_READERS = ("bart", "mvp", "t5", "mt5", "umt5")
_NO_TOKEN = -1


class TaskModule(nn.Module):
    """Calls `model` with its inputs by name, and adds the output `pooled` from `pooler`."""

    def __init__(self, model: Any, inputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs = model, list(inputs)
        self.outputs: list[str] = []
        self.pooler: nn.Module | None = None
        self.pooled, self.pooled_from = "", HIDDEN
        self.has_language_head = type(model).__name__.endswith((*_LANGUAGE_HEADS, "ForMaskedLM"))
        is_classifier = type(model).__name__.endswith("ForSequenceClassification")
        self.reads_end_token = is_classifier and model.config.model_type in _END_TOKEN_READERS
        self.marks_padding = _mark_padding(model)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        results = self.results(dict(zip(self.inputs, tensors, strict=True)))
        return [results[name] for name in self.outputs]

    def results(self, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.reads_end_token:
            return {LOGITS: self._classify_at_end_token(feeds["input_ids"], feeds[MASK])}
        given: dict[str, object] = dict(feeds)
        if self.marks_padding:
            given["input_ids"] = feeds["input_ids"].masked_fill(feeds[MASK] == 0, _NO_TOKEN)
        if self.has_language_head:
            given["output_hidden_states"] = True
        result = self.model(**given)
        results = {name: value for name, value in result.items() if isinstance(value, Tensor)}
        if self.has_language_head:
            results[HIDDEN] = result["hidden_states"][-1]
        if self.pooler is not None:
            results[self.pooled] = self.pooler(results[self.pooled_from], feeds.get(MASK))
        return results

    def _classify_at_end_token(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        """BART, T5 and their relatives select it in a way that makes a size depend on the ids."""
        model = self.model
        start = torch.full_like(input_ids[:, :1], model.config.decoder_start_token_id)
        shifted = torch.cat([start, input_ids], 1)[:, :-1]
        hidden = model.base_model(input_ids, attention_mask=mask, decoder_input_ids=shifted)[0]
        ends = (input_ids == model.config.eos_token_id) & (mask != 0)
        logits: Tensor = model.classification_head(pool(hidden, ends, "lasttoken").to(hidden.dtype))
        return logits


def _mark_padding(model: Any) -> bool:
    """A decoder's classifier finds a text's end by the padding token, and without one refuses a
    batch. It is given an id that no text holds, which only its embedding must not see."""
    if not (type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "score")):
        return False
    config = model.config.get_text_config()
    if config.pad_token_id is not None:
        return False
    config.pad_token_id = _NO_TOKEN
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0].clamp(min=0))
    return True


class _Flatten(nn.Module):
    def forward(self, vector: Tensor, mask: Tensor | None) -> Tensor:
        return vector.flatten(1)


def describe_outputs(
    loaded: Loaded,
    inputs: Inputs,
    locations: Sequence[Location],
    sentence: SentenceFiles | None,
    pooling: Pooling | None,
) -> tuple[TaskModule, Task | None, tuple[str, ...]]:
    """The module to export, its task if it takes more than tensors, and notes."""
    module, name = TaskModule(loaded.model, list(inputs.example)), type(loaded.model).__name__
    results = _usable_results(module, loaded, inputs.example)
    module.outputs = list(results)
    kind: Kind = next((kind for end, kind in _KINDS.items() if name.endswith(end)), "features")
    is_text, output, notes = "input_ids" in inputs.example, LOGITS, list[str]()
    if name.endswith(_LANGUAGE_HEADS):
        notes.append(
            f"{name} is none of the families that generate; it gives logits and embeddings"
        )
    if loaded.head is not None:
        if pooling is None and (loaded.head.name != "score" or loaded.settings.has("auto_map")):
            raise ExportError(
                f"only the checkpoint's own code says how {loaded.head.name!r} pools the tokens; "
                "give that as --pooling"
            )
        kind, module.outputs = "classification", [LOGITS]
        module.pooler, module.pooled = Pooler([pooling or "lasttoken"], [loaded.head.layer]), LOGITS
    elif "decoder_input_ids" in inputs.example or len(inputs.axes.keys() & _MAIN_INPUTS) > 1:
        kind = "features"
    elif kind == "embedding" or pooling is not None:
        kind, output = "embedding", "sentence_embedding" if is_text else "embedding"
        if sentence and sentence.pooler:
            module.outputs, module.pooler = [HIDDEN], sentence.pooler
            sentence.pooler.modes = (pooling,) if pooling else sentence.pooler.modes
        else:
            causal = name.endswith(_LANGUAGE_HEADS)
            module.pooled_from, module.pooler = _pooler(results, inputs, pooling, causal=causal)
        module.pooled = output
        module.outputs.append(output)
        if module.pooler is None:
            kind, module.outputs = "features", list(results)

    if (spec := inputs.preprocessing) is None:
        return module.eval(), None, tuple(notes)
    task = Task(kind=kind, input=spec, output=output, tokenizer=inputs.tokenizer)
    if kind == "embedding" and sentence:
        task = replace(task, similarity=sentence.similarity)
    elif kind == "transcription":
        model_type, count = loaded.model.config.model_type, results[LOGITS].shape[-1]
        if found := ctc_labels(locations, model_type, count):
            task = replace(task, labels=tuple(found[0]), clean_up_spaces=found[1])
        else:
            task = replace(task, kind="features")
            notes.append("the checkpoint has no vocabulary of characters, so it gives only logits")
    elif kind.endswith("classification"):
        count = results[LOGITS].shape[-1] if loaded.head is None else loaded.head.layer.out_features
        task = replace(
            task,
            labels=_labels(loaded, count),
            activation=_activation(loaded, count, is_audio=spec.modality == "audio"),
            rerank_activation=score_activation(sentence, loaded.settings) if count == 1 else "none",
        )
    if task.kind == "features":
        task = replace(task, output=module.outputs[0])
    return module.eval(), task, tuple(notes)


def _usable_results(
    module: TaskModule, loaded: Loaded, example: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A backbone is often saved without the pooler that its class has, which is then left out."""
    try:
        with torch.no_grad(), for_inference(module), quiet():
            results = module.results(example)
    except Exception as error:  # a model may raise anything for inputs that it does not expect
        raise ExportError(
            f"a {type(loaded.model).__name__} fails on {', '.join(example)} ({first_line(error)}); "
            "export it as a module, with an example of yours (ssmrt export file.py:function)"
        ) from error
    spoilt = {name for name, tensor in results.items() if loaded.missing and tensor.isnan().any()}
    if spoilt - {"pooler_output"} or spoilt == results.keys():
        raise missing_weights(loaded)
    return {name: tensor for name, tensor in results.items() if name not in spoilt}


def _pooler(
    results: Mapping[str, Tensor], inputs: Inputs, pooling: Pooling | None, *, causal: bool
) -> tuple[str, nn.Module | None]:
    """The output that becomes the embedding, and how. Text gets sentence-transformers' default."""
    is_image = "pixel_values" in inputs.example
    has_tokens = HIDDEN in results and results[HIDDEN].dim() == 3
    if pooling is None:
        for name in (*_VECTORS, *(["pooler_output"] if is_image else [])):
            if name in results:
                return name, _Flatten()
        pooling = "cls" if is_image else "lasttoken" if causal else "mean"
    elif not has_tokens:
        raise ExportError("the model has no sequence of hidden states to pool; leave out --pooling")
    return HIDDEN, Pooler([pooling]) if has_tokens else None


def _labels(loaded: Loaded, count: int) -> tuple[str, ...]:
    own = getattr(getattr(loaded.model, "config", None), "id2label", None)
    names = {str(k): v for k, v in (own or loaded.settings.section("id2label").values).items()}
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _activation(loaded: Loaded, count: int, *, is_audio: bool) -> Activation:
    """As transformers' pipelines choose it."""
    problem = loaded.settings.values.get("problem_type")
    if problem == "regression":
        return "none"
    is_lone_score = count == 1 and not is_audio
    return "sigmoid" if problem == "multi_label_classification" or is_lone_score else "softmax"
