"""Exported folders in onnxruntime-genai, against `Generator` on the same folder."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import pytest

from ssmrt.export import export_checkpoint
from ssmrt.runtime import Chat, Generator, Limits, Sampling, library_path
from tests.export.checkpoint.test_families import WIDER, WIDER_DELTA, WIDER_EXPERTS
from tests.export.genai.tiny import CONTEXT, reply, start
from tests.models import tiny_mamba_ssm, tiny_transformers
from tests.runtime.test_stored import STORED

KINDS = ["hybrid", "attention", "recurrent"]


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(2, 60, length).tolist()


def greedy(generator, tokens, count):
    """As in genai, an end token is not a part of the result."""
    result = generator.generate(tokens, Sampling(max_tokens=count, temperature=0))
    return [token for token in result.token_ids if token not in generator.metadata.end_tokens]


def overlaid(folder, **session_options):
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session_options}}}))
    return genai.Model(config)


def assert_same_turns(folder, lengths=(70, 1, 9), count=12):
    """The prefix cache makes `Generator` cut the sequence into the same steps as genai does."""
    theirs, tokens = start(genai.Model(str(folder)), do_sample=False), []
    with Generator(folder, "cpu", 1) as ours:
        for turn, length in enumerate(lengths):
            tokens += (new := prompt(length, turn))
            expected = greedy(ours, tokens, count)
            assert reply(theirs, new, count) == expected
            tokens += expected
    assert len(tokens) > sum(lengths)


@pytest.fixture(scope="module", params=KINDS)
def opened(request, genai_export):
    folder = genai_export(request.param)
    with Generator(folder, "cpu", 1, limits=Limits(max_sequences=4)) as generator:
        yield genai.Model(str(folder)), generator


@pytest.mark.parametrize("kind", KINDS)
def test_several_turns_give_the_tokens_of_generator(genai_export, kind):
    assert_same_turns(genai_export(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_the_provider_runs_the_whole_graph_as_one_node(genai_export, kind, tmp_path):
    trace = {"ep.ssmrtexecutionprovider.trace": str(tmp_path / "steps")}
    model = overlaid(genai_export(kind), enable_profiling=str(tmp_path / "profile"), **trace)
    reply(start(model), prompt(5), 2)
    del model
    [profile] = tmp_path.glob("profile*")
    nodes = [event["args"] for event in json.loads(profile.read_text()) if event["cat"] == "Node"]
    assert {(node["provider"], node["node_index"]) for node in nodes} == {
        ("SsmrtExecutionProvider", nodes[0]["node_index"])
    }
    assert "Linear" in (tmp_path / "steps").read_text()


def test_a_reply_runs_to_the_end_of_the_context(opened):
    model, ours = opened
    tokens = prompt(CONTEXT - 30)  # more than one chunk of prefill, and no whole number of pages
    theirs = start(model, max_length=CONTEXT, min_length=CONTEXT)
    expected = ours.generate(tokens, Sampling(max_tokens=30, min_tokens=30, temperature=0))
    assert reply(theirs, tokens, 100) == expected.token_ids
    assert theirs.token_count() == CONTEXT


def test_a_batch_of_unequal_prompts_gives_each_its_own_reply(opened):
    model, ours = opened
    prompts = [prompt(7, 1), prompt(70, 2), [*prompt(20, 3), 1], prompt(1, 4)]
    pad = genai.Tokenizer(model).pad_token_id
    theirs = start(model, batch_size=4, max_length=110)
    theirs.append_tokens(np.array([row + [pad] * (70 - len(row)) for row in prompts], np.int32))
    while not theirs.is_done():
        theirs.generate_next_token()
    for index, row in enumerate(prompts):
        written = theirs.get_sequence(index)[70:].tolist()
        ignored = (pad, *ours.metadata.end_tokens)
        assert [token for token in written if token not in ignored] == greedy(ours, row, 40)


@pytest.mark.parametrize(("pool", "stated"), [(1, 8), (3, 3), (4, 2)])
def test_generators_in_several_threads_share_the_sessions_pool(genai_export, pool, stated):
    folder, prompts = genai_export("recurrent"), [prompt(200, seed) for seed in range(3)]
    model = overlaid(folder, intra_op_num_threads=pool, **{"ssmrt.threads": str(stated)})
    with ThreadPoolExecutor(3) as threads, Generator(folder, "cpu", 1) as ours:
        replies = threads.map(lambda tokens: reply(start(model), tokens, 20), prompts)
        assert list(replies) == [greedy(ours, tokens, 20) for tokens in prompts]


def test_padding_on_the_left_is_refused(opened):
    pad = genai.Tokenizer(opened[0]).pad_token_id
    with pytest.raises(RuntimeError, match="pad prompts on the right only"):
        start(opened[0], batch_size=2).append_tokens(np.array([[pad, 5], [5, 6]], np.int32))


def test_beam_search_is_refused(opened):
    with pytest.raises(RuntimeError, match="num_beams"):
        reply(start(opened[0], num_beams=2, max_length=20), prompt(5), 3)


def test_a_token_that_genai_skips_is_an_error_and_not_a_wrong_reply(opened):
    model, ours = opened
    theirs = start(model, min_length=10)
    theirs.append_tokens(np.array(prompt(5), np.int32))
    theirs.generate_next_token()
    with pytest.raises(RuntimeError, match=r"call get_logits\(\) before append_tokens\(\)"):
        theirs.append_tokens(np.array(prompt(9), np.int32))
    tokens = theirs.get_sequence(0).tolist()
    theirs.rewind_to(0)
    assert reply(theirs, tokens, 8) == greedy(ours, tokens, 8)


def test_attention_alone_rewinds_to_any_length(genai_export):
    folder, tokens = genai_export("attention"), prompt(40)
    theirs = start(genai.Model(str(folder)))
    reply(theirs, tokens, 5)
    theirs.rewind_to(17)
    with Generator(folder, "cpu", 1) as ours:
        assert reply(theirs, [7, 8], 8) == greedy(ours, [*tokens[:17], 7, 8], 8)


@pytest.mark.parametrize("kind", ["hybrid", "recurrent"])
def test_a_recurrent_state_rewinds_only_to_a_snapshot(genai_export, kind):
    folder, tokens = genai_export(kind), prompt(20)
    theirs = start(genai.Model(str(folder)))
    theirs.append_tokens(np.array(tokens, np.int32))
    theirs.snapshot_state()
    reply(theirs, prompt(9, 1), 5)
    theirs.rewind_to(20)
    with Generator(folder, "cpu", 1) as ours:
        assert reply(theirs, [7, 8], 8) == greedy(ours, [*tokens, 7, 8], 8)
    with pytest.raises(RuntimeError, match="snapshot"):
        theirs.rewind_to(10)
    with pytest.raises(RuntimeError, match="does not hold the first 10 tokens"):
        theirs.append_tokens(np.array([7], np.int32))  # genai has cut its sequence all the same


def test_sampling_never_picks_padding_or_a_banned_token(genai_export):
    folder = genai_export("hybrid")
    options = {"do_sample": True, "temperature": 50.0, "random_seed": 1, "min_length": CONTEXT}
    tokens = set(reply(start(genai.Model(str(folder)), **options), [5], CONTEXT))
    with Generator(folder, "cpu", 1) as ours:
        banned = {token for (token,) in ours.metadata.rules.banned_sequences}
        assert len(tokens) > 100 and max(tokens) < ours.metadata.token_count and not tokens & banned


def test_a_json_schema_is_followed(genai_export):
    model = genai.Model(str(genai_export("attention")))
    parameters = genai.GeneratorParams(model)
    schema = {"enum": [{"a": "yes"}, {"a": "no"}], "x-guidance": {"whitespace_flexible": False}}
    parameters.set_guidance("json_schema", json.dumps(schema))
    text = genai.Tokenizer(model).decode(reply(genai.Generator(model, parameters), [5], 100))
    assert json.loads(text) in ({"a": "yes"}, {"a": "no"})


@pytest.mark.parametrize("kind", KINDS)
def test_the_bodies_of_the_two_nodes_compute_what_the_provider_does(genai_export, kind):
    on_custom_ops = {"ssmrt.provider.device": "", "session.disable_cpu_ep_fallback": "0"}
    models = [genai.Model(str(genai_export(kind))), overlaid(genai_export(kind), **on_custom_ops)]
    pad, logits = genai.Tokenizer(models[0]).pad_token_id, []
    for model in models:
        generator = start(model, batch_size=2, max_length=20, min_length=20)
        generator.append_tokens(np.array([[5, 6, pad, pad], [7, 8, 9, 10]], np.int32))
        for _ in range(3):
            generator.generate_next_token()
        logits.append(generator.get_logits())
    np.testing.assert_allclose(*logits, atol=1e-4)


def test_a_copy_of_the_folder_chats_from_any_working_directory(genai_export, tmp_path, monkeypatch):
    shutil.copytree(genai_export("hybrid"), tmp_path / "my models" / "cöpy")
    monkeypatch.chdir(tmp_path)
    assert_same_chat("my models/cöpy", ["Hello, wörld!", "What is  22 + 1?"], 20)


def test_damaged_weights_are_refused_and_change_no_open_model(genai_export, tmp_path):
    folder = shutil.copytree(genai_export("hybrid"), tmp_path / "copy")
    model, weights = genai.Model(str(folder)), folder / "model.onnx.data"
    expected = reply(start(model), prompt(9), 12)
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert reply(start(model), prompt(9), 12) == expected != []
    with pytest.raises(RuntimeError, match="does not match its checksum"):
        genai.Model(str(folder))


def assert_same_chat(folder, questions, count):
    model, messages = genai.Model(str(folder)), []
    tokenizer = genai.Tokenizer(model)
    with Generator(folder, "cpu", 1, limits=Limits(cache_bytes=0)) as ours:
        for question in questions:
            messages.append({"role": "user", "content": question})
            tokens = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages)))
            assert tokens.tolist() == ours.encode(Chat(messages))
            written = reply(start(model, max_length=len(tokens) + count), tokens, count)
            expected = ours.generate(Chat(messages), Sampling(max_tokens=count, temperature=0))
            assert "".join(map(tokenizer.create_stream().decode, written)) == expected.text != ""
            messages.append({"role": "assistant", "content": expected.text})


def test_the_first_format_still_runs_on_this_library(tmp_path):
    """stored/1 holds genai's two files for the Bamba of release 0.1. Never rewrite it."""
    shutil.copytree(Path(__file__).parent / "stored" / "1", tmp_path, dirs_exist_ok=True)
    shutil.copy(STORED / "0.1" / "fp32" / "model.onnx.data", tmp_path)
    shutil.copyfile(library_path(), tmp_path / "libssmrt.so")
    stored, generator = np.load(STORED / "0.1" / "expected.npz"), start(genai.Model(str(tmp_path)))
    for token, expected in zip(stored["input_ids"], stored["fp32"], strict=True):
        generator.append_tokens(np.array([token], np.int32))
        np.testing.assert_allclose(generator.get_logits()[0, 0, :64], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny_transformers.FAMILIES)
def test_every_family_of_transformers(name, tmp_path):
    tiny_transformers.save(name, tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "out", format="genai")
    assert_same_turns(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba1", "mamba2-no-norm", "mamba3", "mamba3-mimo", "attention"])
def test_every_family_of_mamba_ssm(name, tmp_path):
    tiny_mamba_ssm.save(name, tmp_path / "in")
    options = {"mamba3_decay": "heavy_tail"} if "mamba3" in name else {}
    export_checkpoint(tmp_path / "in", tmp_path / "out", format="genai", **options)
    assert_same_turns(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "dtype", "quantize"),
    [
        ("qwen3_5-text", WIDER_DELTA, "fp32", "int8"),
        ("lfm2_moe", WIDER | WIDER_EXPERTS, "fp32", "int4"),
        ("llama", WIDER, "bf16", None),
        ("bamba", {}, "fp16", "int8"),
    ],
)
def test_quantised_and_16_bit_models(name, changes, dtype, quantize, tmp_path):
    tiny_transformers.build(name, **changes).save_pretrained(tmp_path / "in")
    options = {"format": "genai", "tolerance": 10.0 if quantize else None}
    export_checkpoint(tmp_path / "in", tmp_path / "out", dtype, quantize, **options)
    assert_same_turns(tmp_path / "out")


@pytest.mark.slow
def test_a_real_chat_model(genai_export):
    assert_same_chat(genai_export("SmolLM2"), ["Why is the sky blue?", "And at  6 pm? 😀"], 30)
