"""genai_config.json: the graph's names, our library and provider, and the generation settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ssmrt.export.io.ownership import GENAI_GRAPH
from ssmrt.models import StateSpec
from ssmrt.models.checkpoint.settings import Settings
from ssmrt.runtime.format.metadata import LanguageMetadata

CONFIG_FILE = "genai_config.json"
TOKENIZER_FOLDER = "genai_tokenizer"
IDS_INPUT = "token_ids"  # the packed graph has taken the name input_ids

# genai needs a context for every model, and keeps four bytes for each of its tokens.
_UNLIMITED_CONTEXT = 1 << 20
# genai allocates and clears the KV cache for all of max_length, for each generator.
_DEFAULT_CACHED_TOKENS = 1 << 15


@dataclass(frozen=True)
class Vocabulary:
    """The logits that genai gets. Those of banned tokens and of padding are minus infinity."""

    token_count: int
    width: int
    """Above `token_count`, so that the pad token can be one that no text holds."""
    banned: tuple[int, ...]

    @property
    def pad_token(self) -> int:
        return self.token_count


def vocabulary_of(metadata: LanguageMetadata, logit_count: int) -> Vocabulary:
    banned = sorted({tokens[0] for tokens in metadata.rules.banned_sequences})
    return Vocabulary(
        metadata.token_count, max(logit_count, metadata.token_count + 1), tuple(banned)
    )


def search_options(metadata: LanguageMetadata, settings: Settings) -> dict[str, Any]:
    """The checkpoint's generation settings in genai's terms. Refuses those that it lacks."""
    defaults, rules = metadata.defaults, metadata.rules
    samples = settings.flag("do_sample", default=False) and defaults.temperature > 0
    long_bans = [list(tokens) for tokens in rules.banned_sequences if len(tokens) > 1]
    bad_words: Any = settings.values.get("bad_words_ids") or ()
    lacking = {
        "min_p": samples and defaults.min_p,
        "bad_words_ids": any(ban in bad_words for ban in long_bans),
        "sequence_bias": rules.sequence_bias or long_bans,
        "begin_suppress_tokens": rules.banned_first,
        "min_new_tokens": rules.min_new_tokens,
        "max_new_tokens": rules.max_new_tokens,
        "stop_strings": rules.stop_strings,
    }
    for key in filter(lacking.get, lacking):
        settings.refuse(
            key,
            "onnxruntime-genai has no such setting. Remove it, or give a copy of the settings "
            "without it as --generation-config",
        )
    options = {
        "do_sample": samples,
        "temperature": defaults.temperature or 1.0,
        "top_k": min(defaults.top_k, metadata.token_count),
        "top_p": defaults.top_p,
        "repetition_penalty": defaults.repetition_penalty,
        "no_repeat_ngram_size": rules.no_repeat_ngram_size,
        "min_length": rules.min_length,
    }
    return options | ({"max_length": rules.max_length} if rules.max_length else {})


def genai_config(
    metadata: LanguageMetadata,
    specs: Sequence[StateSpec],
    vocabulary: Vocabulary,
    search: dict[str, Any],
    library: str,
    start_token: int | None,
) -> dict[str, Any]:
    caches = [spec for spec in specs if spec.paged]
    heads, _, head_size = caches[0].shape if caches else (1, 1, 1)
    context = metadata.context_limit or _UNLIMITED_CONTEXT
    max_length = search.get("max_length", _DEFAULT_CACHED_TOKENS if caches else context)
    kinds = ("key", "value", "conv", "recurrent")
    decoder = {
        "filename": GENAI_GRAPH,
        "num_hidden_layers": max(len(caches) // 2, 1),
        "num_key_value_heads": heads,
        "head_size": head_size,
        "inputs": {"input_ids": IDS_INPUT}
        | {f"past_{kind}_names": state_name("past", "%d", kind) for kind in kinds},
        "outputs": {f"present_{kind}_names": state_name("present", "%d", kind) for kind in kinds},
        "session_options": {
            "custom_ops_library": library,
            # With this entry, registering the library adds our provider to the session.
            "ssmrt.provider.device": "host",
            "session.disable_cpu_ep_fallback": "1",
            "graph_optimization_level": "ORT_DISABLE_ALL",
            "enable_mem_pattern": False,
            "intra_op_num_threads": 0,  # every physical core; genai would take half of the logical
        },
    }
    model = {
        "type": "decoder",
        "vocab_size": vocabulary.width,
        "context_length": context,
        "bos_token_id": vocabulary.pad_token if start_token is None else start_token,
        "eos_token_id": metadata.end_tokens or [vocabulary.pad_token],
        "pad_token_id": vocabulary.pad_token,
        **({"tokenizer_dir": TOKENIZER_FOLDER} if metadata.tokenizer else {}),
        "decoder": decoder,
    }
    in_place = {"max_length": min(max_length, context), "past_present_share_buffer": True}
    return {"model": model, "search": search | in_place}


def state_name(side: str, layer: int | str, kind: str) -> str:
    """`side` is "past" or "present"."""
    return f"{side}.{layer}.{kind}" + "_state" * (kind in ("conv", "recurrent"))
