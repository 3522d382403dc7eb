"""generation_config.json: each setting gives transformers' reply, or is refused by name."""

import dataclasses
import json

import onnx
import pytest
import torch

from ssmrt.export import export_checkpoint
from ssmrt.export.checkpoint import generation
from ssmrt.export.checkpoint.description import describe
from ssmrt.export.checkpoint.tokenizer import named_tokenizer
from ssmrt.export.errors import ExportError
from ssmrt.models import CheckpointError, load
from ssmrt.models.checkpoint.location import Location
from ssmrt.runtime import Generator, Sampling
from ssmrt.runtime.format.metadata import read_metadata, write_metadata
from tests.models import tiny_transformers

PROMPT = [5, 9, 17, 5, 9]
GREEDY = {"do_sample": False, "max_new_tokens": 24, "eos_token_id": 100}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """transformers' model, its folder and its export, and its greedy reply to PROMPT."""
    folder = tmp_path_factory.mktemp("generation")
    theirs = tiny_transformers.save("llama", folder / "in")
    (folder / "chosen.json").write_text(json.dumps(GREEDY))
    export_checkpoint(folder / "in", folder / "out", generation_config=folder / "chosen.json")
    with Generator(folder / "out", device="cpu") as generator:
        return theirs, folder, list(generator.generate(PROMPT).token_ids)


def described(folder, settings, tokenizer=None):
    (folder / "in" / "generation_config.json").write_text(json.dumps(settings))
    ours = load(folder / "in")
    read = generation.read_generation_settings(None, [Location(folder / "in")], ours)
    return describe(ours, "fp32", read, tokenizer)


def generator_with(folder, metadata):
    """The same graph under other metadata, which is much quicker than another export."""
    graph = onnx.load(folder / "out" / "model.onnx", load_external_data=False)
    entries = {entry.key: entry.value for entry in graph.metadata_props}
    changed = {key: getattr(metadata, key) for key in ("defaults", "rules", "end_tokens")}
    language = dataclasses.replace(read_metadata(entries), tokenizer=metadata.tokenizer, **changed)
    onnx.helper.set_model_props(graph, entries | write_metadata(language))
    (folder / "out" / "model.onnx").write_bytes(graph.SerializeToString())
    return Generator(folder / "out", device="cpu")


# Each takes the plain greedy reply, so that it is sure to change it.
SETTINGS = {
    "suppress_tokens": lambda plain: {"suppress_tokens": plain[:3]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:1]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[2:5], [100], [PROMPT[-1], plain[0]]]},
    "sequence_bias": lambda plain: {"sequence_bias": [[[7], 1.0], [[plain[0], 8], 9.0]]},
    "no_repeat_ngram_size": lambda plain: {
        "no_repeat_ngram_size": 2,
        "sequence_bias": [[[5], 9.0]],
    },
    "no token twice": lambda plain: {"no_repeat_ngram_size": 1, "sequence_bias": [[[5], 9.0]]},
    "repetition_penalty": lambda plain: {"repetition_penalty": 9.0, "sequence_bias": [[[5], 3.0]]},
    "eos_token_id": lambda plain: {"eos_token_id": [100, plain[2]]},
    "min_new_tokens": lambda plain: {"sequence_bias": [[[100], 50.0]], "min_new_tokens": 3},
    "min_length": lambda plain: {"sequence_bias": [[[100], 50.0]], "min_length": 9},
    "max_new_tokens": lambda plain: {"max_new_tokens": 3, "max_length": 6},
    "max_length": lambda plain: {"max_new_tokens": None, "max_length": 12},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_transformers_reply(model, name):
    from transformers import GenerationConfig

    theirs, folder, plain = model
    settings = GREEDY | SETTINGS[name](plain)
    whole = theirs.generate(torch.tensor([PROMPT]), GenerationConfig(**settings))
    with generator_with(folder, described(folder, settings)) as generator:
        reply = list(generator.generate(PROMPT).token_ids)
    assert reply == whole[0, len(PROMPT) :].tolist() != plain


def test_a_requests_own_length_wins_over_the_checkpoints(model):
    _, folder, plain = model
    with generator_with(folder, described(folder, GREEDY | {"max_new_tokens": 3})) as generator:
        assert list(generator.generate(PROMPT, Sampling(max_tokens=9)).token_ids) == plain[:9]


def test_the_checkpoints_stop_strings_end_a_reply(model):
    _, folder, plain = model
    settings = GREEDY | {"stop_strings": bytes(plain[2:4]).decode()}
    with pytest.raises(CheckpointError, match=r"stop_strings.*--tokenizer"):
        described(folder, settings)
    metadata = described(folder, settings, named_tokenizer("bytes", None))
    with generator_with(folder, metadata) as generator:
        assert generator.generate(PROMPT).text == bytes(plain[:2]).decode()
        endless = generator.generate(PROMPT, Sampling(ignore_end_tokens=True))
    assert list(endless.token_ids) == plain


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"typical_p": 0.5, "do_sample": True},
        {"forced_eos_token_id": 2},
        {"watermarking_config": {"bias": 2.0}},
        {"suppress_tokens": "all"},
        {"min_new_tokens": -1},
        {"top_p": "most"},
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused_by_name(model, settings):
    with pytest.raises((CheckpointError, ExportError), match=next(iter(settings))) as caught:
        described(model[1], settings)
    assert "generation_config.json" in str(caught.value)


def test_the_defaults_that_transformers_saves_ask_for_nothing(model):
    from transformers import GenerationConfig

    everything = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    assert described(model[1], everything).rules == described(model[1], {}).rules


def test_every_field_of_transformers_generation_config_is_accounted_for():
    from transformers import GenerationConfig

    applied = """temperature top_k top_p min_p repetition_penalty do_sample eos_token_id max_length
        max_new_tokens min_length min_new_tokens stop_strings suppress_tokens begin_suppress_tokens
        bad_words_ids sequence_bias no_repeat_ngram_size"""
    beam_search_only = "early_stopping length_penalty diversity_penalty num_beam_groups low_memory"
    same_reply = """use_mtp use_cache cache_implementation cache_config max_cache_len compile_config
        disable_compile continuous_batching_config prefill_chunk_size renormalize_logits
        remove_invalid_values return_dict_in_generate pad_token_id bos_token_id speculation_type
        decoder_start_token_id prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind
        transformers_version _from_model_config"""
    known = {*f"{applied} {beam_search_only} {same_reply}".split()}
    known |= {*generation._UNSUPPORTED, *generation._UNSUPPORTED_IN_SAMPLING}
    rest = GenerationConfig().to_dict().keys() - known
    assert {key for key in rest if "assistant" not in key and "output_" not in key} == set()
