import numpy as np
import pytest
import torch

from ssmrt.models import load
from tests.models import formulas, tiny_mamba_ssm
from tests.models.draws import token_ids
from tests.models.stepping import relative_error, stepped_logits

TRAINED = ["mamba1", "mamba2", "hybrid", "mamba3_siso", "mamba3_mimo"]


@pytest.fixture(params=TRAINED)
def trained(request, checkpoint):
    folder = checkpoint(request.param)
    return folder, {k: torch.tensor(v) for k, v in np.load(folder / "expected.npz").items()}


def test_trained_checkpoint_gives_upstreams_logits_whole_and_split(trained):
    folder, expected = trained
    model = load(folder)
    assert relative_error(model(expected["input_ids"]), expected["logits"]) < 1e-5
    (split,) = stepped_logits(model, expected["input_ids"], piece=100)
    assert relative_error(split, expected["logits"][0]) < 1e-5


def test_trained_checkpoint_gives_upstreams_greedy_tokens(trained):
    folder, expected = trained
    greedy = expected["greedy_ids"]
    logits = load(folder)(torch.cat([expected["prompt_ids"], greedy[:, :-1]], 1))
    assert torch.equal(logits[:, -greedy.shape[1] :].argmax(-1), greedy)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
def test_16_bit_model_keeps_state_and_logits_in_fp32(trained, dtype, limit):
    folder, expected = trained
    model = load(folder, dtype=dtype)
    (logits,) = stepped_logits(model, expected["input_ids"][:, :80], piece=50)
    assert model.embedding.dtype == dtype
    assert logits.dtype == torch.float32
    assert all(s.dtype == (dtype if s.paged else torch.float32) for s in model.state_specs())
    assert relative_error(logits, expected["logits"][0, :80]) < limit


@pytest.mark.parametrize("name", tiny_mamba_ssm.VARIANTS)
def test_every_option_follows_the_float64_formulas(name, tmp_path):
    config, weights = tiny_mamba_ssm.save(name, tmp_path)
    model, ids = load(tmp_path), token_ids(2, 20)
    expected = formulas.language_model(weights, config, ids)
    assert relative_error(model(ids), expected) < 1e-5
    for piece in (1, 13):
        long, short = stepped_logits(model, [ids[0], ids[1, :15]], piece)
        assert relative_error(long, expected[0]) < 1e-5
        assert relative_error(short, expected[1, :15]) < 1e-5


@pytest.mark.parametrize("decay", ["heavy_tail", "softplus"])
def test_mamba3_decay_is_an_option_and_is_reported(decay, tmp_path):
    config, weights = tiny_mamba_ssm.save("mamba3", tmp_path)
    model, ids = load(tmp_path, mamba3_decay=decay), token_ids(1, 9)
    assert relative_error(model(ids), formulas.language_model(weights, config, ids, decay)) < 1e-5
    assert f"A is {decay.replace('_', '-')}" in model.config.notes[0]


def test_padding_of_the_vocabulary_is_recorded(tmp_path):
    tiny_mamba_ssm.save("mamba2", tmp_path)
    config = load(tmp_path).config
    assert (config.token_count, config.vocab_size, config.context_limit) == (101, 112, None)


@pytest.mark.parametrize("token", [-1, 112])
def test_id_outside_the_vocabulary_is_refused(token, tmp_path):
    tiny_mamba_ssm.save("mamba2", tmp_path)
    with pytest.raises(ValueError, match=f"token id {token} is outside the vocabulary"):
        load(tmp_path)(torch.tensor([[3, token]]))
