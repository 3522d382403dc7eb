"""The numpy sampler against transformers and by hand, and the library's against both."""

import math
from array import array
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssmrt.runtime import InputError, Sampling
from ssmrt.runtime.engine.sampling import reference
from ssmrt.runtime.engine.sampling.params import SamplingParams
from ssmrt.runtime.format.metadata import GenerationDefaults
from ssmrt.runtime.native import binding, handles


def sample_natively(logits, params, position):
    return int(handles.sample(logits, position, params.struct)["token"][0])


@pytest.fixture(params=[reference.sample, sample_natively], ids=["numpy", "native"])
def samples(request):
    """The tokens that follow the prompt [0], if the logits never change."""

    def sample_many(logits, count, defaults=GenerationDefaults(), **options):  # noqa: B008 (frozen)
        params = SamplingParams.of(Sampling(**options), defaults, 0)
        tokens, logits = array("i", [0]), np.asarray(logits, np.float32)
        for _ in range(count):
            step = replace(params, history=tokens[:], prompt_length=1)
            tokens.append(request.param(logits, step, len(tokens)))
        return tokens[1:].tolist()

    return sample_many


@settings(max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    count=st.sampled_from([1, 3, 255, 256, 700, 9001]),
    spread=st.sampled_from([0, 0.1, 3, 40]),
    has_ties=st.booleans(),
    is_masked=st.booleans(),
    options=st.fixed_dictionaries(
        {"logprobs": st.sampled_from([0, 5, 100])},
        optional={
            "temperature": st.sampled_from([0, 0.3, 2, 1e6]),
            "top_k": st.sampled_from([2, 40, 300, 10**12]),
            "top_p": st.sampled_from([0, 0.37, 0.93]),
            "min_p": st.sampled_from([0.05, 1]),
            "repetition_penalty": st.sampled_from([0.5, 1.3]),
            "presence_penalty": st.sampled_from([-1, 0.7]),
            "frequency_penalty": st.just(0.4),
            "logit_bias": st.sampled_from([{0: 4.0}, {0: -math.inf}]),
        },
    ),
)
def test_the_library_samples_what_numpy_does(seed, count, spread, has_ties, is_masked, options):
    random = np.random.default_rng(seed)
    logits = (spread * random.standard_normal(count)).astype("f")
    logits = logits.round() if has_ties else logits
    params = replace(
        SamplingParams.of(Sampling(seed=seed, **options), GenerationDefaults(), 0),
        history=array("i", [count + 5, *random.integers(count, size=30)]),
        prompt_length=12,
        allowed=random.bytes(count // 8 + 1) if is_masked else None,
    )
    [(token, logprobs)] = handles.sample(logits, 31, params.struct)
    assert token == reference.sample(logits, params, 31)
    if token >= 0:
        expected = reference.log_probabilities(logits, token, params.logprobs)
        np.testing.assert_allclose(logprobs[: len(expected)].tolist(), expected, 1e-6, 1e-4)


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
def test_samples_follow_the_distribution_of_transformers(samples, options):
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

    counts = np.bincount(samples(logits, 3000, seed=1, **options), minlength=700)

    assert not counts[expected == 0].any()
    assert counts[expected > 12].all()
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected) + 3).all()


def test_seeded_samples_survive_the_rounding_that_batching_brings(samples):
    random = np.random.default_rng(0)
    logits = random.standard_normal(50_000)
    nudged = logits + 1e-5 * random.standard_normal(50_000)
    assert (
        samples(logits, 100, seed=-7)
        == samples(nudged, 100, seed=-7)
        != samples(logits, 100, seed=7)
    )


@pytest.mark.parametrize(
    "options", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 2e-6}, {"top_p": 1e-9}]
)
def test_the_tightest_settings_are_greedy(samples, options):
    assert samples([0.0, 2.0, 1.9, -1e30, -np.inf], 20, **options) == [1] * 20


def test_the_models_defaults_apply_only_where_the_request_is_silent(samples):
    greedy = GenerationDefaults(temperature=0)
    assert set(samples([0, 0.1], 40, defaults=greedy)) == {1}
    assert set(samples([0, 0.1], 40, defaults=greedy, temperature=1, seed=0)) == {0, 1}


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
def test_penalties_and_bias(samples, logits, options, expected):
    assert samples(logits, len(expected), temperature=0, **options) == expected


def test_a_banned_token_is_never_sampled_however_hot(samples):
    options = {"temperature": 1e6, "logit_bias": {0: -math.inf}, "seed": 0}
    assert set(samples([9, 0, 0], 60, **options)) == {1, 2}


@pytest.mark.parametrize("logits", [[1, np.nan, 2], [0, np.inf], [-np.inf, -np.inf]])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(samples, logits, temperature):
    assert samples(logits, 1, temperature=temperature) == [binding.LOGITS_NOT_FINITE]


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
