"""The engine's side of speculative decoding, on the toy model and without a clock."""

import random
from array import array
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssmrt.runtime import InputError, Limits
from ssmrt.runtime.engine.speculation.prompt_lookup import PromptLookup
from ssmrt.runtime.engine.speculation.speculator import Speculator
from ssmrt.runtime.engine.speculation.step_costs import StepCosts
from tests.runtime.engine.drafting import draft_from, set_costs
from tests.runtime.engine.test_batching import tokens
from tests.runtime.engine.toy_model import KINDS, TOKENS, ToyEngine

OPTIONS = [
    {},
    {"n": 3, "temperature": 1, "seed": 1},
    {"temperature": 1, "seed": 2, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    {"stop_token_ids": [3, 4, 5], "min_tokens": 5},
    {"logprobs": 2, "prompt_logprobs": 0, "logit_bias": {7: 0.5}},
]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**32),
    most=st.sampled_from([0, 1, 7]),
    slots=st.integers(1, 5),
    pages=st.integers(14, 30),
    cache_bytes=st.sampled_from([0, 1500, 1 << 20]),
    step_tokens=st.sampled_from([7, 64]),
)
def test_overlapped_and_drafted_steps_give_each_request_its_solo_reply(kind, seed, most, **limits):
    dice, stem, plain, sent = random.Random(seed), tokens(50, 0), ToyEngine(kind), []
    texts = []
    with pytest.MonkeyPatch.context() as patch:
        draft_from(patch, texts, TOKENS)
        engine = ToyEngine(kind, speculator=Speculator(most, StepCosts(0)), **limits)
        for _ in range(8):
            prompt = dice.choice([stem[: dice.choice([1, 24, 50])], *texts[-1:]])[:70]
            prompt = prompt + tokens(dice.choice([0, 0, 3]), 1)
            count, options = dice.choice([5, 6, 30]), dice.choice(OPTIONS)
            expected = plain.generate(prompt, count, **options)
            texts += [prompt + reply.token_ids for reply in expected.replies]
            sent.append((engine.submit(prompt, count, **options), expected))
            for _ in range(dice.choice([0, 1, 2, 20])):
                engine.core.step()
            if dice.random() < 0.15:
                dice.choice(sent)[0].cancel()
        engine.drain()

    for request, expected in sent:
        result = request.result()
        if not request.cancelled:
            assert result.replies == expected.replies
            assert result.prompt_logprobs == expected.prompt_logprobs
        for ours, theirs in zip(result.replies, expected.replies, strict=True):
            assert ours.token_ids == theirs.token_ids[: len(ours.token_ids)]
    statistics = engine.statistics
    assert (statistics.running, statistics.pages_used) == (0, 0)
    assert (statistics.accepted_draft_tokens > 0) == (most > 0)


def test_snapshots_on_their_way_to_the_cache_count_against_it():
    """Or a burst of prompts would overflow the room that a GPU has for them."""
    engine = ToyEngine(
        "recurrent",
        slots=60,
        step_tokens=2000,
        cache_bytes=4 * 10,
        speculator=Speculator(0, StepCosts(0)),
    )
    engine.runner.save_slot = mock.Mock(wraps=engine.runner.save_slot)
    requests = [engine.submit(tokens(17, seed), 2) for seed in range(60)]
    engine.drain()
    assert engine.runner.save_slot.call_count == 10 and all(request.done for request in requests)


def test_right_drafts_save_their_steps_and_are_counted(monkeypatch):
    reply = ToyEngine("hybrid").generate([1], 100).token_ids
    draft_from(monkeypatch, [[1, *reply]], TOKENS, errors=0)
    engine = ToyEngine("hybrid", speculator=Speculator(7, StepCosts(0)))
    assert engine.generate([1], 100).token_ids == reply
    statistics = engine.statistics
    assert statistics.steps == 100 - statistics.accepted_draft_tokens < 50
    assert statistics.draft_acceptance_rate == 1


@pytest.mark.parametrize(("each_draft", "drafts"), [(0.02, True), (1.0, False)])
def test_a_loop_is_drafted_only_where_drafts_cost_less_than_steps(each_draft, drafts, monkeypatch):
    set_costs(monkeypatch, each_draft)
    engine = ToyEngine("hybrid", speculator=Speculator(7, StepCosts(0)))
    assert engine.generate([1], 100, logit_bias={4: 9}).token_ids == [4] * 100
    assert engine.statistics.steps < 30 if drafts else engine.statistics.draft_tokens == 0


def test_text_whose_matches_lead_nowhere_soon_goes_undrafted(monkeypatch):
    set_costs(monkeypatch, each_draft=0.1)
    engine = ToyEngine("recurrent", speculator=Speculator(7, StepCosts(0)))
    engine.generate(tokens(600, 0), 300)  # half of its pairs of tokens have occurred before
    assert engine.statistics.draft_tokens < 15


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 9, 2], []),
        ([1, 2, 3, 4, 5, 6, 7, 3, 4, 8, 1, 2, 3, 4], [5, 6, 7]),  # the longest match
        ([1, 2, 5, 1, 2, 6, 9, 1, 2], [6]),  # of equals, the latest
        ([7, 8] * 20, [7, 8, 7, 8]),  # past the end of the text
        ([256, 512, 0, 9, 1, 2], []),  # the same bytes, across tokens
    ],
)
def test_prompt_lookup_continues_the_best_match(text, drafts):
    assert list(PromptLookup(array("i", text)).propose(4).tokens[: len(drafts) or None]) == drafts


@given(text=st.lists(st.sampled_from([0, 1, 256]), max_size=60), seen=st.integers(0, 60))
def test_prompt_lookup_finds_a_longest_match_however_it_got_there(text, seen):
    def matched(source):
        pairs = zip(reversed(text[:source]), reversed(text), strict=False)
        return next((n for n, (a, b) in enumerate(pairs) if a != b), source)

    lookup = PromptLookup(growing := array("i", text[:seen]))
    lookup.propose(1)
    growing.extend(text[seen:])
    lookup.propose(1)
    longest = min(max(map(matched, range(len(text))), default=0), 32)
    assert min(lookup._matched, 32) == (longest if longest > 1 else 0)
    assert matched(lookup._source) >= lookup._matched


def test_step_costs_are_measured_despite_slow_first_steps_and_expire():
    costs = StepCosts(free_tokens=9)
    for seconds in (50, 80, 1.0, 9):
        costs.record(1, 0, seconds)
        assert costs.seconds(1) is None
    costs.record(1, 0, 1.0)
    guess = costs.seconds(1, 5)
    assert costs.seconds(1) == 1 < guess < 2
    for _ in range(5):
        costs.record(1, 5, 6.0)
    assert costs.seconds(1, 5) == pytest.approx(6) and costs.seconds(1, 9) > 6
    for _ in range(3000):
        costs.record(1, 0, 1.0)
    assert costs.seconds(1, 5) == guess


@pytest.mark.parametrize("value", [-1, 1.5, "4"])
def test_a_bad_number_of_draft_tokens_is_refused(value):
    with pytest.raises(InputError, match="draft_tokens"):
        Limits(draft_tokens=value)
