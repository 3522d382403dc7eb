"""Every transformers family, from its saved checkpoint to a running file."""

import numpy as np
import pytest
import torch

from ssmrt.export import export_checkpoint
from ssmrt.runtime import Generator, Limits, Sampling
from tests.export.checkpoint.test_trained import error
from tests.models import tiny_transformers


@pytest.fixture(scope="module", params=tiny_transformers.FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = tiny_transformers.save(request.param, folder / "in")
    export_checkpoint(folder / "in", folder / "out")
    ids = torch.randint(model.config.vocab_size, (1, 70), generator=torch.manual_seed(1))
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
            assert error(generator.logits(ids), expected) < 1e-4


def test_logits_are_transformers_whole_split_and_token_by_token(family):
    assert_matches(family, "cpu")
    assert_matches(family, "portable")
    assert_matches(family, "cpu:nodes")


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda", "cuda:nodes"])
def test_logits_on_a_gpu_are_transformers(family, device):
    assert_matches(family, device)


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "quantize"), [("bf16", None), ("fp16", "int8")])
def test_experts_in_16_bits_on_a_gpu_are_near_transformers(dtype, quantize, tmp_path):
    model = tiny_transformers.save("granitemoehybrid", tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "out", dtype, quantize)
    ids = torch.randint(model.config.vocab_size, (1, 70), generator=torch.manual_seed(1))
    expected = tiny_transformers.reference_logits(model, ids)[0].numpy()
    for step_tokens in (70, 7, 1):
        with Generator(tmp_path / "out", "cuda", limits=Limits(step_tokens=step_tokens)) as gpu:
            errors = list(map(error, gpu.logits(ids[0].tolist()), expected))
        assert np.median(errors) < 3e-2  # rounding may send a token to another expert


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
