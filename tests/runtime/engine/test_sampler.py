import math

import numpy as np
import pytest

from ssmrt.runtime import InferenceError, InputError, Sampling
from ssmrt.runtime.engine.sampling.sampler import Sampler
from ssmrt.runtime.format.metadata import GenerationDefaults


def sampler(prompt=(0,), defaults=GenerationDefaults(), **options):  # noqa: B008 (it is frozen)
    return Sampler(Sampling(**options), defaults, prompt, 0)


def draws(logits, count, **options):
    source = sampler(**options)
    return [source.draw(np.asarray(logits, np.float32)) for _ in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 7},
        {"temperature": 1.3, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
    ],
)
def test_draws_follow_the_distribution_of_transformers(options):
    import torch
    from transformers.generation import logits_process as warpers

    logits = 3 * np.random.default_rng(0).standard_normal(700).astype(np.float32)
    scores = torch.tensor(logits)[None]
    for name, warper in [
        ("temperature", warpers.TemperatureLogitsWarper),
        ("top_k", warpers.TopKLogitsWarper),
        ("top_p", warpers.TopPLogitsWarper),
        ("min_p", warpers.MinPLogitsWarper),
    ]:
        if name in options:
            scores = warper(options[name])(None, scores)
    expected = 3000 * scores[0].softmax(0).numpy()

    counts = np.bincount(draws(logits, 3000, seed=1, **options), minlength=700)

    assert not counts[expected == 0].any()
    assert counts[expected > 12].all()
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected) + 3).all()


def test_seeded_draws_survive_the_rounding_that_batching_brings():
    random = np.random.default_rng(0)
    logits = random.standard_normal(50_000)
    nudged = logits + 1e-5 * random.standard_normal(50_000)
    assert draws(logits, 100, seed=-7) == draws(nudged, 100, seed=-7) != draws(logits, 100, seed=7)


@pytest.mark.parametrize(
    "options", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 2e-6}, {"top_p": 1e-9}]
)
def test_the_tightest_settings_are_greedy(options):
    assert draws([0.0, 2.0, 1.9, -1e30, -np.inf], 20, **options) == [1] * 20


def test_the_models_defaults_apply_only_where_the_request_is_silent():
    greedy = GenerationDefaults(temperature=0)
    assert set(draws([0, 0.1], 40, defaults=greedy)) == {1}
    assert set(draws([0, 0.1], 40, defaults=greedy, temperature=1, seed=0)) == {0, 1}


@pytest.mark.parametrize(
    ("logits", "options", "expected"),
    [
        ([3, 2, 1.4], {"repetition_penalty": 2}, [1, 0, 0, 0]),
        ([-1, -1.5, -3], {"repetition_penalty": 2}, [1, 0, 0, 0]),
        ([3, 2.5, 1], {"presence_penalty": 1}, [0, 1, 0, 0]),
        ([3, 2.5, 1.2], {"frequency_penalty": 1}, [0, 1, 0, 1, 2]),
        ([3, 2, 1], {"logit_bias": {2: 1.5, 0: -math.inf}}, [2, 2]),
    ],
)
def test_penalties_and_bias(logits, options, expected):
    assert draws(logits, len(expected), temperature=0, **options) == expected


def test_a_banned_token_is_never_drawn_however_hot():
    options = {"temperature": 1e6, "logit_bias": {0: -math.inf}, "seed": 0}
    assert set(draws([9, 0, 0], 60, **options)) == {1, 2}


@pytest.mark.parametrize("logits", [[1, np.nan, 2], [0, np.inf], [-np.inf, -np.inf]])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(logits, temperature):
    with pytest.raises(InferenceError, match="not finite"):
        draws(logits, 1, temperature=temperature)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", -1),
        ("max_tokens", 2.5),
        ("temperature", math.nan),
        ("temperature", "hot"),
        ("top_p", 1.5),
        ("top_k", True),
        ("repetition_penalty", 0),
        ("frequency_penalty", math.inf),
        ("logit_bias", {"5": 1}),
        ("logit_bias", {5: math.inf}),
        ("stop", ["ok", ""]),
        ("n", 0),
        ("logprobs", 101),
        ("json_schema", "{}"),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        Sampling(**{name: value})
