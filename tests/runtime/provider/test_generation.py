"""Generation through the C API, which samples and on a GPU runs ahead, against numpy's."""

import itertools
import weakref
from dataclasses import replace

import numpy as np
import pytest

from ssmrt.runtime import DeviceError, Generator, InferenceError, InputError, Limits, Sampling
from ssmrt.runtime.engine import core
from ssmrt.runtime.engine.runners.native import NativeRunner
from ssmrt.runtime.engine.speculation.step_costs import StepCosts
from ssmrt.runtime.format.metadata import GenerationDefaults, LanguageMetadata, write_metadata
from ssmrt.runtime.native.handles import Batch, Context
from ssmrt.runtime.types.sampling import MAX_TOP_LOGPROBS
from tests.runtime.provider.graphs import Graph, assert_close
from tests.runtime.provider.test_steps import HYBRID

GREEDY = Sampling(max_tokens=40, temperature=0)


@pytest.fixture(params=["ssmrt:mock", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def ahead(monkeypatch):
    """For each step, whether it was started before its tokens were known. None has drafts."""
    monkeypatch.setattr(StepCosts, "seconds", lambda *_: None)
    steps, submit = [], NativeRunner.submit

    def noting(self, step):
        if self.depth:
            steps.append(step.previous is not None)
        return submit(self, step)

    monkeypatch.setattr(NativeRunner, "submit", noting)
    return steps


def bigram(folder, logits):
    """A language model whose logits are a row of this table, chosen by the last token."""
    g = Graph()
    g.inputs = {}
    ids = g.input("input_ids", np.int64, ["tokens"])
    rows, *_ = (
        g.input(name, np.int32, [name])
        for name in ("logit_rows", "offsets", "slots", "past_lengths")
    )
    count, vocabulary = logits.shape
    choices = np.eye(count, dtype="f")[np.arange(vocabulary) % count]
    g.Gemm(g.Gather(g.Gather(choices, ids), rows), logits.T.copy(), transB=1)
    g.nodes[-1].output[0] = "logits"
    metadata = LanguageMetadata(
        family="bigram",
        dtype="fp32",
        token_count=vocabulary - 3,
        fingerprint="bigram",
        defaults=GenerationDefaults(),
    )
    g.save(folder / "model.onnx", "logits", shape=["rows", vocabulary], **write_metadata(metadata))
    return folder


OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": {5: 9.0, 7: -np.inf}, "repetition_penalty": 3.0},
    {"temperature": 0.7, "logprobs": 0},
    {"temperature": 0, "logprobs": MAX_TOP_LOGPROBS},
    {"temperature": 1.5, "top_k": 40, "logprobs": 7},
    {"temperature": 1, "top_p": 0.6},
    {"temperature": 1, "top_p": 0.9, "top_k": 3000, "min_p": 0.02},
    {"temperature": 1e-4, "top_p": 1e-9},
    {"temperature": 1, "top_k": 5, "presence_penalty": 1.5, "frequency_penalty": 0.5, "n": 3},
    {"temperature": 1, "logit_bias": {4100: 12.0}, "prompt_logprobs": 2},
]


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    "device", ["cpu", "ssmrt:mock", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_every_option_samples_what_numpy_does_alone_or_in_a_batch(ties, device, tmp_path):
    logits = 3 * np.random.default_rng(0).standard_normal((8, 5000)).astype("f")
    logits[:, -3:] = 100  # padding
    folder = bigram(tmp_path, logits.round() if ties else logits)
    samplings = [Sampling(max_tokens=12, seed=seed, **o) for seed, o in enumerate(OPTIONS)]
    prompts = [[seed, 3, seed] for seed in range(len(OPTIONS))]
    with Generator(folder, "portable", 1) as host, Generator(folder, device, 2) as gpu:
        expected = host.generate(prompts, samplings)
        alone = [gpu.generate(*request) for request in zip(prompts, samplings, strict=True)]
        together = gpu.generate(prompts, samplings)
    for ours, theirs in zip(alone + together, expected * 2, strict=True):
        assert [r.token_ids for r in ours.replies] == [r.token_ids for r in theirs.replies]
        for kind in ("logprobs", "prompt_logprobs"):
            found, wanted = (
                [(e.token_id, e.logprob) for t in getattr(r, kind) or () for e in (t, *t.top)]
                for r in (ours, theirs)
            )
            np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize(("length", "cached"), [(3, 0), (40, 40)])
def test_a_prompt_is_followed_at_once_even_if_its_state_is_cached(length, cached, device, ahead):
    prompt = list(range(length))
    with Generator(HYBRID, "cpu", 1) as host, Generator(HYBRID, device) as gpu:
        expected = host.generate(prompt, GREEDY).token_ids
        assert gpu.generate(prompt, GREEDY).token_ids == expected
        assert ahead[:3] == [False, True, True]
        again = gpu.generate(prompt, GREEDY)
    assert (again.token_ids, again.usage.cached_tokens) == (expected, cached)


def test_steady_decoding_runs_ahead_and_fetches_no_logits(device, ahead, monkeypatch):
    monkeypatch.delattr(Batch, "read")
    prompts, limits = [[1, 2, 3], [4] * 60, [5]], Limits(cache_bytes=0)
    samplings = [replace(GREEDY, max_tokens=count) for count in (80, 30, 3)]
    with Generator(HYBRID, "portable", 1) as host, Generator(HYBRID, device, limits=limits) as gpu:
        assert gpu.generate(prompts, samplings) == host.generate(prompts, samplings)
    assert sum(ahead) >= 74 and len(ahead) <= 84


def test_penalties_over_long_histories_run_ahead_and_sample_what_numpy_does(
    device, ahead, tmp_path
):
    """Slots are reused, so the device's counts are dropped as well as extended."""
    random = np.random.default_rng(0)
    folder = bigram(tmp_path, random.standard_normal((8, 300)).astype("f"))
    prompts = [random.integers(300, size=size).tolist() for size in (200, 3, 70, 70, 130)]
    options = [
        {"repetition_penalty": 1.5},
        {"frequency_penalty": 0.3, "logit_bias": {5: 6.0}},
        {"presence_penalty": 1, "repetition_penalty": 0.8, "temperature": 1, "seed": 0},
        {"frequency_penalty": 0.1, "min_tokens": 20, "stop_token_ids": [296], "n": 2},
        {"presence_penalty": -0.2, "frequency_penalty": 0.2},
    ]
    samplings = [replace(GREEDY, max_tokens=140, **each) for each in options]
    with (
        Generator(folder, "portable", 1) as host,
        Generator(folder, device, limits=Limits(max_sequences=2, cache_bytes=0)) as gpu,
    ):
        assert gpu.generate(prompts, samplings) == host.generate(prompts, samplings)
    assert sum(ahead) >= len(ahead) - 5


def test_the_prefix_cache_stays_on_the_device_and_stops_no_step(device, ahead, monkeypatch):
    prompts = [[*range(64), *range(first, first + 20)] for first in (1, 2, 3, 1)]
    with Generator(HYBRID, "cpu", 1) as host:
        expected = [host.generate(prompt, GREEDY) for prompt in prompts]
    monkeypatch.setattr(Context, "_copy", lambda *arguments: arguments[-1] and pytest.fail())
    with Generator(HYBRID, device) as gpu:
        assert [gpu.generate(prompt, GREEDY) for prompt in prompts] == expected
    assert [result.usage.cached_tokens for result in expected] == [0, 0, 64, 84]
    assert ahead.count(False) == len(prompts)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_batch_under_schemas_runs_ahead(is_late, device, ahead, exported, monkeypatch):
    fields = {"name": {"type": "string", "maxLength": 20}, "size": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    sampling = Sampling(max_tokens=60, temperature=1, seed=1, json_schema=schema, n=7)
    with Generator(exported("mamba2"), "cpu", 1) as host:
        expected = host.generate("x = ", sampling)
    monkeypatch.setattr(core, "_MASK_GRACE_SHARE", 0)
    monkeypatch.setattr(core, "_MASK_GRACE_SECONDS", 0 if is_late else 10)
    with Generator(exported("mamba2"), device) as gpu:
        assert gpu.generate("x = ", sampling) == expected
    assert is_late or sum(ahead) > 10


@pytest.mark.parametrize("keep_state", [False, True])
def test_a_reply_that_stops_unforeseen_leaves_a_state_to_go_on_from(
    keep_state, device, ahead, exported
):
    with Generator(exported("mamba2"), "cpu", 1) as host:
        prompt = list(b"def read(self, size):")
        varied = replace(GREEDY, temperature=1, seed=0)
        reply = host.generate(prompt, varied).token_ids
        length = next(
            n for n in range(20, 40) if bytes(reply).find(bytes(reply[n - 4 : n])) == n - 4
        )
        stopping = replace(varied, stop=[bytes(reply[length - 4 : length]).decode()])
        longer = prompt + reply[:length] + list(b" = ")
        expected = host.generate(longer, GREEDY).token_ids
    with Generator(exported("mamba2"), device) as gpu:
        first = gpu.generate(prompt, stopping, keep_state=keep_state)
        assert first.token_ids == reply[:length] and any(ahead) != keep_state
        second = gpu.generate(longer, GREEDY)
        assert second.usage.cached_tokens == len(prompt) + length - keep_state
        assert second.token_ids == expected
        if keep_state:
            assert gpu.generate(" = ", GREEDY, state=first.state).token_ids == expected


def test_replies_come_go_and_are_preempted_while_others_run_ahead(device, ahead):
    random = np.random.default_rng(0)
    prompts = [random.integers(64, size=size).tolist() for size in random.integers(1, 60, 14)]
    samplings = [
        replace(GREEDY, max_tokens=int(n), ignore_end_tokens=True)
        for n in random.integers(1, 130, 14)
    ]
    with Generator(HYBRID, "cpu", 1) as host:
        expected = [result.token_ids for result in host.generate(prompts, samplings)]
        footprint = host._backend._thread._core.capacity.footprint
    limits = Limits(
        max_sequences=3, state_bytes=3 * footprint.slot_bytes + 5 * footprint.page_bytes
    )
    with Generator(HYBRID, device, limits=limits) as gpu:
        with gpu.submit([1], replace(GREEDY, max_tokens=None)) as cancelled:
            requests = [gpu.submit(*pair) for pair in zip(prompts, samplings, strict=True)]
            next(cancelled), next(cancelled), next(cancelled)
        assert [request.result().token_ids for request in requests] == expected
        assert gpu.statistics().preemptions and any(ahead)
        assert gpu.statistics().pages_used == 0


@pytest.mark.parametrize("failing", [5, 20])
def test_a_step_that_fails_ahead_changes_no_reply(failing, device, exported, monkeypatch):
    prompts = ["def read(self, ", "class Reader:"]
    samplings = [Sampling(max_tokens=count, temperature=1, seed=count) for count in (20, 30)]
    with Generator(exported("mamba2"), "cpu", 1) as host:
        expected = [result.text for result in host.generate(prompts, samplings)]
    steps, start = itertools.count(), Batch.submit

    def spoiling(*arguments):
        start(*arguments)
        if next(steps) == failing:
            raise InferenceError("no room")

    monkeypatch.setattr(Batch, "submit", spoiling)
    with (
        Generator(exported("mamba2"), device) as gpu,
        gpu.submit("x", replace(GREEDY, max_tokens=None)),
    ):
        assert [result.text for result in gpu.generate(prompts, samplings)] == expected
    assert next(steps) > 30


def test_closing_frees_the_device_although_a_failed_request_is_kept(device):
    with Generator(HYBRID, device) as gpu:
        context = weakref.ref(gpu._backend._thread._core._runner._context)
        gpu.generate([1] * 40, GREEDY)
        request = gpu.submit([1], Sampling(logit_bias=dict.fromkeys(range(64), -np.inf)))
        with pytest.raises(InputError):
            request.result()
    assert context() is None


@pytest.mark.parametrize("name", ["mamba1", "hybrid", "mamba3_mimo"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2)])
def test_a_prompts_chunks_are_replayed_as_its_context_grows(
    name, dtype, tolerance, device, exported, checkpoint
):
    if (dtype, device) == ("bf16", "ssmrt:mock"):
        pytest.skip("the mock takes the same path for every type")
    with np.load(checkpoint(name) / "expected.npz") as file:
        ids, expected = file["input_ids"][0], file["logits"][0]
    with Generator(exported(name, dtype), device, limits=Limits(step_tokens=24)) as gpu:
        for _ in range(3):
            assert_close([gpu.logits(ids)], [expected], tolerance)
        assert gpu._backend.model.compiled.replays >= gpu.statistics().steps / 3


def test_a_schema_binds_the_samples_and_may_leave_no_token(device, exported):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    sampling = Sampling(max_tokens=30, temperature=1, seed=1, json_schema=schema)
    with (
        Generator(exported("mamba2"), "cpu", 1) as host,
        Generator(exported("mamba2"), device) as gpu,
    ):
        assert gpu.generate("x = ", sampling).text == host.generate("x = ", sampling).text
        with pytest.raises(InputError, match="no token to choose"):
            gpu.generate("x = ", replace(sampling, logit_bias=dict.fromkeys(range(256), -np.inf)))


@pytest.mark.parametrize("device", ["cpu", "ssmrt:mock"])
def test_state_in_bf16_needs_a_gpu(device):
    with pytest.raises(DeviceError, match=r"state in bf16 needs .* GPU"):
        Generator(HYBRID, device, limits=Limits(state_dtype="bf16"))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("step_tokens", [1, 7])
def test_state_in_bf16_keeps_the_logits_and_is_saved_as_fp32(
    dtype, step_tokens, exported, checkpoint
):
    with np.load(checkpoint("mamba2") / "expected.npz") as file:
        ids, expected = file["input_ids"][0, :64], file["logits"][0, :64]
    limits = Limits(state_dtype="bf16", step_tokens=step_tokens)
    with Generator(exported("mamba2", dtype), "cuda", limits=limits) as gpu:
        with gpu.submit("def ", replace(GREEDY, max_tokens=None)):  # so that steps are mixed
            assert_close([gpu.logits(ids)], [expected], 3e-2)
        state = gpu.prefill(ids[:40])
        assert gpu.generate(ids[40:], replace(GREEDY, max_tokens=1), state=state).token_ids == [
            expected[-1].argmax()
        ]
    with Generator(exported("mamba2", dtype), "cuda") as gpu:
        exact = gpu.prefill(ids[:40]).tensors
    assert {tensor.dtype for tensor in state.tensors.values()} == {np.dtype(np.float32)}
    assert_close([state.tensors[name] for name in exact], exact.values(), 3e-2)


@pytest.mark.cuda
@pytest.mark.parametrize("lengths", [[1000], [1, 450, 1, 3], [9] * 40], ids=str)
def test_state_in_bf16_is_carried_by_every_scan_kernel(lengths, exported):
    """A long prompt is divided among blocks, and many short ones go through fp32 scratch rows."""
    random = np.random.default_rng(0)
    first, second = ([random.integers(256, size=n).tolist() for n in lengths] for _ in range(2))
    sampling = replace(GREEDY, max_tokens=1)

    def states(device, dtype, **limits):
        with Generator(exported("mamba2", dtype), device, limits=Limits(**limits)) as generator:
            starts = generator.generate(first, sampling, keep_state=True)
            requests = [
                generator.submit(ids, sampling, state=start.state, keep_state=True)
                for ids, start in zip(second, starts, strict=True)
            ]
            return [t for request in requests for t in request.result().state.tensors.values()]

    assert_close(states("cuda", "bf16", state_dtype="bf16"), states("cpu", "fp32"), 3e-2)
