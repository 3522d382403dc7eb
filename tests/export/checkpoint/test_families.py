"""Every transformers family, from its saved checkpoint to a running file."""

import numpy as np
import pytest
import torch

from ssmrt.export import export_checkpoint
from ssmrt.runtime import Generator, Limits, Sampling, State
from tests.export.checkpoint.test_trained import error
from tests.models import tiny_transformers
from tests.models.draws import VOCABULARY

COMPILING = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# Large enough to be quantised, and for the tensor cores.
WIDER = {"hidden_size": 64, "intermediate_size": 96}
WIDER_DELTA = WIDER | {"linear_key_head_dim": 32, "linear_value_head_dim": 48}
WIDER_EXPERTS = {"moe_intermediate_size": 32}


def is_compiled(generator):
    return generator._backend.model.native is not None


@pytest.fixture(scope="module", params=tiny_transformers.FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = tiny_transformers.save(request.param, folder / "in")
    export_checkpoint(folder / "in", folder / "out")
    ids = torch.randint(VOCABULARY, (1, 70), generator=torch.manual_seed(1))
    return (
        folder / "out",
        ids[0].tolist(),
        tiny_transformers.reference_logits(model, ids)[0].numpy(),
    )


def assert_matches(family, device):
    folder, ids, expected = family
    for step_tokens in (70, 29, 1):
        limits = Limits(step_tokens=step_tokens, max_sequences=1)
        with Generator(folder, device=device, limits=limits) as generator:
            assert is_compiled(generator) == (device in ("cpu", "cuda"))
            assert error(generator.logits(ids), expected) < 1e-4


def test_logits_are_transformers_whole_split_and_token_by_token(family):
    assert_matches(family, "cpu")
    assert_matches(family, "portable")
    assert_matches(family, "cpu:nodes")


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda", "cuda:nodes"])
def test_logits_on_a_gpu_are_transformers(family, device):
    assert_matches(family, device)


@pytest.mark.parametrize("device", COMPILING)
def test_the_prefix_cache_and_a_saved_state_continue_as_a_fresh_run(family, device, tmp_path):
    folder, ids, expected = family
    greedy = Sampling(max_tokens=1, temperature=0, ignore_end_tokens=True)
    with Generator(folder, device) as generator:
        generator.prefill(ids[:66]).save(tmp_path / "state")
        cached = generator.generate(ids, greedy)
    with Generator(folder, device, limits=Limits(cache_bytes=0)) as generator:
        resumed = generator.generate(ids[66:], greedy, state=State.load(tmp_path / "state"))
    assert cached.usage.cached_tokens >= 64 and resumed.usage.cached_tokens >= 64
    assert cached.token_ids == resumed.token_ids == [expected[-1].argmax()]


def assert_near(name, changes, device, dtype, quantize, tolerance, folder):
    model = tiny_transformers.build(name, **changes)
    model.save_pretrained(folder / "in")
    export_checkpoint(folder / "in", folder / "out", dtype, quantize)
    ids = torch.randint(VOCABULARY, (1, 70), generator=torch.manual_seed(1))
    expected = tiny_transformers.reference_logits(model, ids)[0].numpy()
    for step_tokens in (70, 7, 1):
        with Generator(folder / "out", device, limits=Limits(step_tokens=step_tokens)) as generator:
            assert is_compiled(generator)
            errors = list(map(error, generator.logits(ids[0].tolist()), expected))
        assert np.median(errors) < tolerance  # rounding may send a token to another expert


@pytest.mark.parametrize("device", COMPILING)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5-text", WIDER_DELTA),
        pytest.param("qwen3_next", WIDER_DELTA | WIDER_EXPERTS, marks=pytest.mark.slow),
        pytest.param("olmo_hybrid", WIDER_DELTA, marks=pytest.mark.slow),
        pytest.param("lfm2_moe", WIDER | WIDER_EXPERTS, marks=pytest.mark.slow),
    ],
)
def test_int8_is_compiled_and_near_transformers(name, changes, device, tmp_path):
    assert_near(name, changes, device, "fp32", "int8", 0.1, tmp_path)


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "quantize"), [("bf16", None), ("fp16", "int8")])
@pytest.mark.parametrize(
    ("name", "changes", "tolerance"),
    [("granitemoehybrid", {}, 3e-2), ("qwen3_5-text", WIDER_DELTA, 6e-2), ("lfm2", WIDER, 5e-2)],
)
def test_16_bits_on_a_gpu_are_near_transformers(
    name, changes, tolerance, dtype, quantize, tmp_path
):
    assert_near(name, changes, "cuda", dtype, quantize, tolerance, tmp_path)


@pytest.mark.slow
def test_a_real_chat_model_gives_transformers_greedy_reply(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from ssmrt.runtime import Chat

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}]
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    whole = model.generate(**prompt, max_new_tokens=80, do_sample=False)[0].tolist()
    expected = whole[prompt["input_ids"].shape[1] :]

    export_checkpoint(name, tmp_path)
    with Generator(tmp_path, device="cpu") as generator:
        assert generator.encode(Chat(messages)) == prompt["input_ids"][0].tolist()
        result = generator.generate(Chat(messages), Sampling(max_tokens=80, temperature=0))
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)
    np.testing.assert_array_equal(result.token_ids, expected)
