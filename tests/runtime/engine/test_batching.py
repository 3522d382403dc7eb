import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssmrt.runtime import InferenceError
from tests.runtime.engine.toy_model import (
    CRASHES,
    GIVES_NAN,
    KINDS,
    TOKENS,
    ToyEngine,
    greedy,
    logits_after,
)

every_kind = pytest.mark.parametrize("kind", KINDS)


def tokens(count, seed):
    return random.Random(seed).choices(range(TOKENS), k=count)


@every_kind
@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    slots=st.integers(1, 5),
    pages=st.integers(14, 40),
    cache_bytes=st.sampled_from([0, 1500, 1 << 20]),
    step_tokens=st.sampled_from([1, 7, 64]),
)
def test_any_traffic_gives_each_request_its_solo_reply(
    kind, seed, slots, pages, cache_bytes, step_tokens
):
    engine = ToyEngine(
        kind, slots=slots, pages=pages, cache_bytes=cache_bytes, step_tokens=step_tokens
    )
    dice, stems, sent = random.Random(seed), [tokens(50, 0), tokens(50, 1)], []
    for _ in range(12):
        prompt = dice.choice(stems)[: dice.choice([1, 16, 24, 35, 50])]
        prompt += tokens(dice.choice([0, 0, 3, 20]), dice.randrange(3))
        count, scores = dice.choice([0, 1, 5, 30]), dice.choice([None, None, 0])
        request = engine.submit(prompt, count, n=dice.choice([1, 1, 3]), prompt_logprobs=scores)
        sent.append((request, prompt, count, scores))
        for _ in range(dice.choice([0, 0, 1, 9])):
            engine.core.step()
        if dice.random() < 0.15:
            dice.choice(sent)[0].cancel()
    engine.drain()

    for request, prompt, count, scores in sent:
        result, expected = request.result(), greedy(kind, prompt, count)
        for reply in result.replies:
            whole = reply.finish_reason == "length"
            assert whole or request.cancelled
            assert reply.token_ids == (expected if whole else expected[: len(reply.token_ids)])
        assert result.usage.completion_tokens == sum(len(r.token_ids) for r in result.replies)
        if scores is not None and not request.cancelled:
            assert [entry.token_id for entry in result.prompt_logprobs] == prompt[1:]
    statistics = engine.statistics
    assert (statistics.running, statistics.pages_used) == (0, 0)
    assert statistics.cache_bytes <= cache_bytes


@every_kind
def test_a_system_prompt_is_skipped_once_it_has_repeated_and_so_is_the_last_turn(kind):
    engine, system = ToyEngine(kind), tokens(480, 0)
    prompts = [[*system, first, *tokens(20, first)] for first in (1, 2, 3)]
    results = [engine.generate(prompt, 20) for prompt in prompts]
    prompts.append(prompts[2] + results[2].token_ids + tokens(10, 4))
    results.append(engine.generate(prompts[3], 20))

    second = 480 if kind == "attention" else 0
    assert [result.usage.cached_tokens for result in results] == [0, second, 480, 520]
    assert [result.token_ids for result in results] == [greedy(kind, p, 20) for p in prompts]
    assert sum(map(sum, engine.runner.steps)) == sum(
        len(prompt) + 19 - result.usage.cached_tokens
        for prompt, result in zip(prompts, results, strict=True)
    )


@every_kind
def test_requests_that_arrive_together_read_their_shared_prefix_once(kind):
    engine, system = ToyEngine(kind), tokens(200, 0)
    prompts = [[*system, first, 5, 6] for first in range(4)]
    requests = [engine.submit(prompt, 4) for prompt in prompts]
    engine.drain()
    results = [request.result() for request in requests]
    assert [result.usage.cached_tokens for result in results] == [0, 192, 192, 192]
    assert [result.token_ids for result in results] == [greedy(kind, p, 4) for p in prompts]


@every_kind
@pytest.mark.parametrize("together", [False, True])
def test_scopes_share_nothing(kind, together):
    engine, prompt, requests = ToyEngine(kind), tokens(40, 0), []
    for scope in (b"a", b"b", b"", b"a"):
        requests.append(engine.submit(prompt, 4, scope=scope))
        if not together:
            engine.drain()
    engine.drain()
    assert [request.result().usage.cached_tokens for request in requests] == [0, 0, 0, 40]


@every_kind
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("length", "known"), [(60, 36), (60, 50), (600, 535)])
def test_a_right_guess_at_the_next_token_looks_like_a_wrong_one(kind, together, length, known):
    secret = tokens(length, 0)

    def observed(guess):
        engine = ToyEngine(kind)
        _theirs = engine.submit(secret, 2)
        if not together:
            engine.drain()
        start = [*secret[:known], guess, (secret[known + 1] + 1) % TOKENS]
        usages = [engine.generate(start + tokens(20, seed), 1).usage for seed in (1, 2)]
        return usages, engine.runner.steps, engine.statistics

    assert observed(secret[known]) == observed((secret[known] + 1) % TOKENS)


def test_keys_that_are_not_finite_stay_out_of_the_cache():
    engine, start = ToyEngine("attention"), tokens(40, 0)
    [pool], run = engine.runner.pages.pools, engine.runner.run

    def overflow(feeds):
        logits = run(feeds)
        pool.array[feeds["block_table"][0, 0]] = np.nan
        return logits

    engine.runner.run = overflow
    engine.generate([*start, 1, 2], 0)
    engine.runner.run = run
    assert engine.generate([*start, 3], 5).token_ids == greedy("attention", [*start, 3], 5)


def test_a_second_question_about_a_long_document_skips_most_of_it():
    engine, document = ToyEngine("recurrent"), tokens(1000, 0)
    engine.generate(document + tokens(30, 1), 1)
    assert engine.generate(document + tokens(30, 2), 1).usage.cached_tokens > 950


@every_kind
def test_a_repeated_prompt_gets_its_first_token_without_a_step(kind):
    engine, prompt = ToyEngine(kind), tokens(40, 0)
    first = engine.generate(prompt, 1)
    again = engine.generate(prompt, 1)
    assert (again.token_ids, again.usage.cached_tokens) == (first.token_ids, 40)
    assert engine.runner.steps == [[40]]


def test_replies_keep_flowing_while_a_long_prompt_is_read():
    engine = ToyEngine("recurrent", step_tokens=16, cache_bytes=0)
    _reply = engine.submit([1], 100)
    engine.core.step()
    _prompt = engine.submit(tokens(160, 0), 1)
    for _ in range(10):
        engine.core.step()
    assert engine.runner.steps[1:] == [[1, 16]] * 10


def test_a_short_prompt_does_not_wait_for_a_long_one():
    engine = ToyEngine("recurrent", step_tokens=16)
    long, short = engine.submit(tokens(400, 0), 1), engine.submit(tokens(6, 1), 1)
    engine.core.step()
    assert short.done
    assert not long.done


@pytest.mark.parametrize("kind", ["hybrid", "attention"])
@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_when_pages_run_out_a_reply_is_resumed_later_with_the_same_draws(kind, cache_bytes):
    options = [{"temperature": 1, "seed": seed, "frequency_penalty": 0.1} for seed in range(3)]
    engine = ToyEngine(kind, pages=12, cache_bytes=cache_bytes)
    requests = [engine.submit([seed], 80, **each) for seed, each in enumerate(options)]
    engine.drain()
    assert engine.statistics.preemptions > 0
    for seed, request in enumerate(requests):
        alone = ToyEngine(kind).generate([seed], 80, **options[seed])
        assert request.result().token_ids == alone.token_ids


@every_kind
def test_n_replies_differ_and_share_one_pass_over_the_prompt(kind):
    engine = ToyEngine(kind, slots=2, cache_bytes=0)
    result = engine.generate(tokens(40, 0), 10, n=5, temperature=1, seed=3)
    assert len({tuple(reply.token_ids) for reply in result.replies}) == 5
    assert sum(map(sum, engine.runner.steps)) == 40 + 5 * 9
    assert result.token_ids == engine.generate(tokens(40, 0), 10, temperature=1, seed=3).token_ids


@every_kind
@pytest.mark.parametrize(("poison", "message"), [(CRASHES, "crashed"), (GIVES_NAN, "not finite")])
def test_a_request_that_fails_fails_alone(kind, poison, message):
    engine = ToyEngine(kind)
    before = engine.submit(tokens(9, 0), 12)
    engine.core.step()
    bad, after = engine.submit([1, 2, poison], 12, n=2), engine.submit(tokens(9, 1), 12)
    engine.drain()
    with pytest.raises(InferenceError, match=message):
        bad.result()
    assert before.result().token_ids == greedy(kind, tokens(9, 0), 12)
    assert after.result().token_ids == greedy(kind, tokens(9, 1), 12)
    assert (engine.statistics.running, engine.statistics.pages_used) == (0, 0)


def test_cancelling_frees_the_slot_for_the_next_step_whether_running_or_queued():
    engine = ToyEngine("hybrid", slots=1)
    running, queued, last = (engine.submit([n], count) for n, count in enumerate([999, 999, 1]))
    engine.core.step()
    queued.cancel()
    running.cancel()
    engine.core.step()
    reasons = [request.result().finish_reason for request in (running, queued, last)]
    assert reasons == ["cancelled", "cancelled", "length"]


def test_prompt_logprobs_cover_a_prompt_that_is_cached_and_read_in_pieces():
    engine, prompt = ToyEngine("hybrid", step_tokens=7), tokens(40, 0)
    engine.generate(prompt, 1)
    scores = engine.generate(prompt, 0, prompt_logprobs=2).prompt_logprobs
    for position, entry in enumerate(scores, 1):
        logits = logits_after("hybrid", prompt[:position])[:TOKENS].astype(np.float64)
        expected = logits - np.log(np.exp(logits).sum())
        assert entry.logprob == pytest.approx(expected[prompt[position]], abs=1e-5)
        assert [top.token_id for top in entry.top] == np.argsort(-expected)[:2].tolist()
    assert len(scores) == 39
