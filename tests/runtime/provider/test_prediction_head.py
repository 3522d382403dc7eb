"""Drafting with a stored export's prediction head, which has random weights."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from ssmrt.runtime import Generator, InputError, Limits, Sampling, Session
from ssmrt.runtime.engine.speculation.acceptance import AcceptanceRate, Proposal
from ssmrt.runtime.engine.speculation.head import PredictionHead
from ssmrt.runtime.engine.speculation.prompt_lookup import PromptLookup
from tests.models import tiny_heads
from tests.runtime.engine.drafting import set_costs
from tests.runtime.test_stored import STORED

EXPORT = STORED / "0.2" / "head"
PROMPT = np.random.default_rng(0).integers(101, size=50).tolist()
SEEDED = Sampling(max_tokens=40, temperature=3, seed=0, ignore_end_tokens=True)
# Every token is as likely as any other, so a draft is right if it has the model's random numbers.
UNIFORM = replace(SEEDED, temperature=1e6)


@pytest.fixture(params=["cpu", "ssmrt:mock", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def use_only_the_head(patch, each_draft=0.0, head_step=0.0):
    set_costs(patch, each_draft)
    patch.setattr(PredictionHead, "seconds", lambda *_: head_step)
    patch.setattr(PromptLookup, "propose", lambda *_: Proposal())


def assert_drafts_follow_the_formula(export, weights, device, tolerance=0.1):
    """The default tolerance is for 8-bit weights, whose error grows with each further draft."""
    steps, submit = [], PredictionHead._submit

    def noting(head, readers, states, rows):
        step = submit(head, readers, states, rows)
        if rows:
            steps.append(
                (readers[0].tokens.tolist(), readers[0].drafted[:], step.read("logits", 0, 1)[0])
            )
        return step

    with pytest.MonkeyPatch.context() as patch:
        use_only_the_head(patch)
        patch.setattr(AcceptanceRate, "record", lambda *_: None)
        patch.setattr(PredictionHead, "_submit", noting)
        with Generator(export, device, 1, limits=Limits(step_tokens=24)) as generator:
            text = PROMPT + generator.generate(PROMPT, SEEDED).token_ids
            assert 0.1 < generator.statistics().draft_acceptance_rate < 0.9
            model_states = torch.from_numpy(generator.hidden_states(text)).double()
    errors = []
    for tokens, drafted, logits in steps:
        sure = len(tokens) - len(drafted)
        assert tokens[:sure] == text[1 : 1 + sure]
        states = model_states[:sure]
        for length in range(sure, len(tokens) + 1):
            expected, own = tiny_heads.run(weights, states, tokens[:length])
            states = torch.cat([states, own[-1:]])
        errors.append(np.linalg.norm(logits - expected[-1].numpy()) / expected[-1].norm())
    assert {len(drafted) for _, drafted, _ in steps} == {0, 1, 2, 3}
    assert np.quantile(errors, 0.8) < tolerance  # a near tie among experts may go either way
    return text[len(PROMPT) :]


def test_a_stored_head_computes_its_formula_and_changes_no_reply(device):
    weights = {k: torch.from_numpy(v) for k, v in np.load(STORED / "0.2" / "head.npz").items()}
    reply = assert_drafts_follow_the_formula(EXPORT, weights, device)
    with Generator(EXPORT, "portable", 1) as stock:
        assert stock.generate(PROMPT, SEEDED).token_ids == reply


def test_the_head_draws_the_models_random_numbers_in_a_batch_and_after_a_cached_prefix(
    device, monkeypatch
):
    use_only_the_head(monkeypatch)
    prompts = [PROMPT, [*PROMPT, 1, 2], [3], PROMPT]
    samplings = [replace(UNIFORM, seed=seed, n=1 + seed % 2) for seed in range(len(prompts))]
    with Generator(EXPORT, device, 1, limits=Limits(draft_tokens=0)) as plain:
        expected = [result.replies for result in plain.generate(prompts, samplings)]
    with Generator(EXPORT, device, 1) as generator:
        assert [result.replies for result in generator.generate(prompts, samplings)] == expected
        statistics = generator.statistics()
    assert statistics.cached_tokens >= 100 and statistics.accepted_draft_tokens > 150
    assert statistics.draft_acceptance_rate == 1


def test_a_head_that_is_seldom_right_is_soon_left_alone(device, monkeypatch):
    use_only_the_head(monkeypatch, each_draft=0.05, head_step=0.15)
    with Generator(EXPORT, device, 1) as generator:
        generator.generate(PROMPT, replace(SEEDED, temperature=0, max_tokens=200))
        assert 0 < generator.statistics().draft_tokens < 15


def _change_metadata(path, old, new):
    model = onnx.load(path, load_external_data=False)
    entries = {entry.key: entry.value.replace(old, new) for entry in model.metadata_props}
    onnx.helper.set_model_props(model, entries)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda at: (at / "prediction_head.onnx").unlink(), "is missing"),
        (lambda at: (at / "prediction_head.onnx.data").write_bytes(b""), "is truncated"),
        (
            lambda at: _change_metadata(at / "prediction_head.onnx", 'print": "', 'print": "0'),
            "same export",
        ),
        (
            lambda at: _change_metadata(at / "model.onnx", 'n": 1, "finger', 'n": 2, "finger'),
            "version 2",
        ),
    ],
)
def test_a_model_whose_head_cannot_be_used_warns_and_runs(spoil, reason, tmp_path, caplog):
    spoil(shutil.copytree(EXPORT, tmp_path / "copy"))
    with Generator(tmp_path / "copy", "cpu", 1) as generator:
        assert len(generator.generate(PROMPT, SEEDED).token_ids) == 40
    assert "the prediction head is not used" in caplog.text and reason in caplog.text


def test_the_compiled_head_refuses_states_that_do_not_match_its_tokens():
    with Session(EXPORT / "prediction_head.onnx", "cpu", 1) as session:
        indices = {"offsets": [0, 3], "slots": [0], "past_lengths": [0], "logit_rows": [2]}
        feeds = {
            name: np.int32(value) for name, value in (indices | {"block_table": [[0]]}).items()
        }
        feeds |= {state.past: np.zeros((1, *state.shape), "f") for state in session.states}
        with pytest.raises(InputError, match="as many rows as input_ids"):
            session.run(feeds | {"input_ids": np.arange(3), "token_states": np.ones((2, 32), "f")})
