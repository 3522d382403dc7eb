"""Speculative decoding of compiled models, against the same models without it."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ssmrt.runtime import Generator, InputError, Limits, Sampling
from tests.runtime.engine.drafting import draft_from, set_costs
from tests.runtime.provider.test_steps import HYBRID

PLAIN = Limits(draft_tokens=0)
GREEDY = Sampling(max_tokens=70, temperature=0)
SEEDED = replace(GREEDY, temperature=0.9, top_p=0.95, seed=3)
PROMPT = "# Reads a file in blocks.\ndef read(self, size):"
FIELDS = {"description": {"type": "string", "maxLength": 30}, "is_finished": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}


@pytest.fixture(params=["cpu", "ssmrt:mock", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        for ours, theirs in zip(result.replies, wanted.replies, strict=True):
            assert replace(ours, logprobs=(), state=None) == replace(
                theirs, logprobs=(), state=None
            )
            found, logprobs = ([e.logprob for e in each.logprobs] for each in (ours, theirs))
            np.testing.assert_allclose(found, logprobs, atol=2e-3)


def draft_as(patch, generator, prompts, results):
    pairs = zip(map(generator.encode, prompts), results, strict=True)
    texts = [ids + reply.token_ids for ids, result in pairs for reply in result.replies]
    draft_from(patch, texts, generator.metadata.token_count)


def test_every_option_gives_the_same_reply_alone_or_in_a_batch(device, exported, monkeypatch):
    samplings = [
        GREEDY,
        replace(SEEDED, n=3, logprobs=2),
        replace(SEEDED, repetition_penalty=1.3, frequency_penalty=0.2, logit_bias={101: 1.0}),
        replace(SEEDED, stop="e", min_tokens=25),
        replace(SEEDED, json_schema=SCHEMA, presence_penalty=0.5),
        replace(SEEDED, json_schema=SCHEMA, logprobs=0),
        replace(GREEDY, regex="[a-z ]{50}"),
    ]
    prompts = [f"# {number}\n{PROMPT}" for number in range(len(samplings))]
    with Generator(exported("mamba2"), "portable", 1) as plain:
        expected = plain.generate(prompts, samplings)
    with Generator(exported("mamba2"), device, 1) as generator:
        draft_as(monkeypatch, generator, prompts, expected)
        for prompt, sampling, wanted in zip(prompts, samplings, expected, strict=True):
            accepted = generator.statistics().accepted_draft_tokens
            assert_same([generator.generate(prompt, sampling)], [wanted])
            assert generator.statistics().accepted_draft_tokens > accepted
        assert_same(generator.generate(prompts, samplings), expected)
        assert 0.2 < generator.statistics().draft_acceptance_rate < 0.9


@pytest.mark.parametrize("name", ["mamba1", "mamba3_siso", "mamba3_mimo", "hybrid"])
def test_every_kind_of_state_undoes_its_drafts(name, device, exported, monkeypatch):
    prompts = [PROMPT, "class "]
    with Generator(exported(name), "cpu", 1, limits=PLAIN) as plain:
        expected = plain.generate(prompts, SEEDED)
    with Generator(exported(name), device, 1) as generator:
        draft_as(monkeypatch, generator, prompts, expected)
        assert_same(generator.generate(prompts, SEEDED), expected)
        assert generator.statistics().accepted_draft_tokens > 30


@pytest.mark.parametrize("keep_state", [False, True])
def test_a_reply_that_stops_among_its_drafts_leaves_the_right_state(
    keep_state, device, monkeypatch
):
    prompt, long = list(range(20)), replace(SEEDED, ignore_end_tokens=True)
    with Generator(HYBRID, "cpu", 1, limits=PLAIN) as plain:
        reply = plain.generate(prompt, long).token_ids
        ends = [at + 1 for at in range(17, 70) if reply.index(reply[at]) == at][:4]
        expected = [plain.generate([*prompt, *reply[:end], 5], GREEDY).token_ids for end in ends]
    draft_from(monkeypatch, [prompt + reply], 64, errors=0)
    for end, wanted in zip(ends, expected, strict=True):
        with Generator(HYBRID, device, 1) as generator:
            stopping = replace(long, stop_token_ids=[reply[end - 1]])
            first = generator.generate(prompt, stopping, keep_state=keep_state)
            assert first.token_ids == reply[:end] and generator.statistics().steps < end
            second = generator.generate([*prompt, *reply[:end], 5], GREEDY)
            assert second.token_ids == wanted and second.usage.cached_tokens >= 19 + end
            if keep_state:
                assert generator.generate([5], GREEDY, state=first.state).token_ids == wanted


def test_drafts_survive_preemption_and_stop_at_the_end_of_the_kv_cache(device, monkeypatch):
    prompts, sampling = [[1], [2], [3]], replace(SEEDED, max_tokens=None, ignore_end_tokens=True)
    with Generator(HYBRID, "cpu", 1) as roomy:
        footprint = roomy._backend._thread._core.capacity.footprint
    size = 3 * footprint.slot_bytes + 3 * footprint.page_bytes
    limits = Limits(max_sequences=3, state_bytes=size)
    with Generator(HYBRID, "cpu", 1, limits=replace(limits, draft_tokens=0)) as plain:
        expected = plain.generate(prompts, sampling)
    with Generator(HYBRID, device, 1, limits=limits) as generator:
        draft_as(monkeypatch, generator, prompts, expected)
        assert_same(generator.generate(prompts, sampling), expected)
        statistics = generator.statistics()
    assert statistics.preemptions and statistics.accepted_draft_tokens and not statistics.pages_used
    assert len(expected[0].token_ids) == 64 * statistics.pages


@pytest.mark.parametrize("most", [0, 2, None])
def test_prompt_lookup_is_on_by_default_and_keeps_to_its_limit(most, device, monkeypatch):
    set_costs(monkeypatch, each_draft=0.02)
    with Generator(HYBRID, device, 1, limits=Limits(draft_tokens=most)) as generator:
        assert generator.generate([1], replace(GREEDY, logit_bias={9: 99})).token_ids == [9] * 70
        assert generator.statistics().steps in {0: [70], 2: range(24, 32), None: range(20)}[most]


@pytest.mark.parametrize("device", ["portable", "cpu", "ssmrt:mock"])
def test_tokens_that_a_schema_forces_cost_no_steps(device, exported):
    value = {"a long key": "and a long value, which the schema dictates"}
    sampling = replace(GREEDY, max_tokens=200, json_schema={"enum": [[1, value, 2], [1, value, 3]]})
    with Generator(exported("mamba2"), device, 1, limits=PLAIN) as generator:
        result = generator.generate(PROMPT, sampling)
        assert json.loads(result.text)[1] == value and result.finish_reason == "stop"
        assert generator.statistics().steps <= 8  # the choices are three spaces and a digit
        cut = generator.generate(PROMPT, replace(sampling, stop="long"))
        assert cut.text == result.text.partition("long")[0]
        assert generator.generate(PROMPT, replace(sampling, max_tokens=11)).text == result.text[:11]
        with pytest.raises(InputError, match="no token to choose"):
            generator.generate(PROMPT, replace(sampling, logit_bias={ord("k"): -np.inf}))


def test_forced_tokens_whose_logprobs_are_wanted_go_as_drafts(device, exported):
    sampling = replace(GREEDY, choice=["x" + "abc" * 20], logprobs=1)
    with Generator(exported("mamba2"), "portable", 1) as plain:
        expected = plain.generate(PROMPT, sampling)
    with Generator(exported("mamba2"), device, 1) as generator:
        assert_same([generator.generate(PROMPT, sampling)], [expected])
        assert generator.statistics().steps <= 10
