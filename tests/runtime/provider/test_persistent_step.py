"""Steps of one token, which Hopper runs as one persistent kernel, against models in PyTorch."""

import numpy as np
import pytest
import torch

from benchmarks import family_shapes, quick_export
from ssmrt.export import export_checkpoint
from ssmrt.runtime import Generator, Limits, Sampling
from ssmrt.runtime.tools.tuning import step_choices
from tests.models import tiny_transformers
from tests.models.draws import VOCABULARY

pytestmark = pytest.mark.cuda

# No size divides evenly among the SMs, and rows take several tiles.
SHAPES = {
    "gated_experts": {
        "model_type": "granitemoehybrid",
        "vocab_size": 301,
        "hidden_size": 1152,
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 36,
        "mamba_d_state": 256,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "attention_multiplier": 0.1,
        "position_embedding_type": "rope",
        "num_local_experts": 3,
        "num_experts_per_tok": 3,  # all, so that rounding cannot change the choice
        "intermediate_size": 1096,
    },
    "branches": {
        "model_type": "falcon_h1",
        "vocab_size": 301,
        "hidden_size": 200,
        "num_hidden_layers": 2,
        "mamba_d_ssm": 96,
        "mamba_n_heads": 8,
        "mamba_d_state": 136,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "intermediate_size": 40,
    },
    "groups": {
        "model_type": "nemotron_h",
        "vocab_size": 52003,
        "hidden_size": 1160,
        "num_attention_heads": 6,
        "hybrid_override_pattern": "M*-",
        "mamba_num_heads": 112,
        "mamba_head_dim": 80,
        "ssm_state_size": 72,
        "n_groups": 14,
        "num_key_value_heads": 3,
        "head_dim": 80,
        "intermediate_size": 9000,
    },
}


def decoding_error(export, model, prompt_length, device="ssmrt:cuda", **limits):
    """The largest error of the log-probabilities of greedy decoding, over their spread."""
    prompt = np.random.default_rng(prompt_length).integers(VOCABULARY, size=prompt_length).tolist()
    sampling = Sampling(max_tokens=12, temperature=0, ignore_end_tokens=True, logprobs=20)
    with Generator(
        export, device, limits=Limits(max_sequences=3, draft_tokens=0, **limits)
    ) as generator:
        choices = step_choices(generator._backend.model, 1, 2)
        steps = [choice for choice in choices if choice.op == "Step"]
        if any(each.declined == "architecture" for step in steps for each in step.candidates):
            pytest.skip("the persistent kernel needs Hopper")
        assert [step.kernel for step in steps] == ["persistent"] * ("persistent=0" not in device)
        with generator.submit(prompt[::-1] * 2, sampling) as other:  # which leaves its state behind
            other.result()
        result = generator.generate(prompt, sampling)
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + result.token_ids]))[0, prompt_length - 1 : -1]
    errors = [
        abs(top.logprob - row[top.token_id])
        for row, found in zip(logits.log_softmax(-1), result.logprobs, strict=True)
        for top in found.top
    ]
    return max(errors) / logits.std()


@pytest.mark.parametrize(
    "name",
    ["granitemoehybrid", "falcon_h1-norm-then-gate", "nemotron_h-latent", "llama"],
)
def test_a_family_decodes_as_in_transformers(name, tmp_path):
    reference = tiny_transformers.save(name, tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "out")

    def model(ids):
        return reference(ids, use_cache=False).logits

    for length in (1, 60, 300):
        assert decoding_error(tmp_path / "out", model, length) < 1e-3
    assert decoding_error(tmp_path / "out", model, 5, "ssmrt:cuda,persistent=0") < 1e-3


@pytest.mark.parametrize(
    ("name", "state"), [("gated_experts", "fp32"), ("branches", "fp32"), ("groups", "bf16")]
)
def test_large_layers_in_bf16_decode_as_in_pytorch(name, state, tmp_path, monkeypatch):
    monkeypatch.setitem(family_shapes.FAMILIES, name, SHAPES[name])
    model = family_shapes.random_model(name)
    quick_export.trace_family(name, tmp_path / "traced.onnx")
    quick_export.write_export(tmp_path / "traced.onnx", model, "", tmp_path / "export")
    for length in (1, 270):
        assert decoding_error(tmp_path / "export", model.float(), length, state_dtype=state) < 0.02
