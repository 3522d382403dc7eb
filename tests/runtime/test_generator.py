import asyncio
import dataclasses
import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

from ssmrt.runtime import (
    Chat,
    Generator,
    InferenceError,
    InputError,
    Limits,
    ModelError,
    OverloadedError,
    Sampling,
    SsmrtError,
    State,
)
from ssmrt.runtime.engine import local
from ssmrt.runtime.engine.runners.ort import CopyingRunner
from ssmrt.runtime.format.metadata import GenerationDefaults
from tests.runtime.variants import with_metadata

NAMES = ["mamba1", "mamba2", "hybrid", "mamba3_siso", "mamba3_mimo"]
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
CUDA_NODES = pytest.param("cuda:nodes", marks=pytest.mark.cuda)
ENDLESS = Sampling(max_tokens=None, temperature=0)


def greedy(count, **options):
    return Sampling(max_tokens=count, temperature=0, **options)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def upstream(checkpoint):
    """Upstream's results for a checkpoint, without their batch axis."""

    def read(name):
        with np.load(checkpoint(name) / "expected.npz") as file:
            return {key: file[key][0] for key in file if file[key].ndim}

    return read


@pytest.fixture(scope="module")
def generator(exported):
    with Generator(exported("mamba2"), "cpu", 1) as opened:
        yield opened


@pytest.fixture(params=["cpu", "ssmrt:mock", CUDA, CUDA_NODES])
def device(request):
    return request.param


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", ["cpu", "portable", CUDA, CUDA_NODES])
def test_it_matches_upstream_in_pieces_and_beside_other_prompts(exported, upstream, name, device):
    expected = upstream(name)
    with Generator(exported(name), device, 1, limits=Limits(step_tokens=77)) as generator:
        logits = generator.logits(expected["input_ids"])
        prompts = [[100, 101], expected["prompt_ids"], expected["input_ids"][:90]]
        results = generator.generate(prompts, [greedy(5), greedy(48), greedy(9)])
    assert (logits.dtype, logits.shape) == (np.float32, expected["logits"].shape)
    assert error(logits, expected["logits"]) < 1e-4
    assert results[1].token_ids == expected["greedy_ids"].tolist()
    assert results[1].text == bytes(results[1].token_ids).decode()
    assert results[2].token_ids[0] == expected["logits"][89].argmax()


@pytest.mark.parametrize("name", NAMES)
def test_any_split_gives_the_same_logits_and_state(exported, upstream, name, device):
    ids = upstream(name)["input_ids"][:21]
    states = []
    for step_tokens in (20, 13, 1):
        limits = Limits(step_tokens=step_tokens, cache_bytes=0)
        with Generator(exported(name), device, 1, limits=limits) as generator:
            assert error(generator.logits(ids), upstream(name)["logits"][:21]) < 1e-4
            states.append(generator.prefill(ids).tensors)
    for state in states[1:]:
        assert max(error(state[key], states[0][key]) for key in states[0]) < 1e-4


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["mamba2", "hybrid"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_16_bit_pools_work_on_a_gpu(exported, upstream, name, dtype, tmp_path):
    expected = upstream(name)
    with Generator(exported(name, dtype), "cuda") as generator:
        assert error(generator.logits(expected["input_ids"]), expected["logits"]) < 3e-2
        generator.prefill(expected["input_ids"][:200]).save(tmp_path / "state")
        scored = generator.generate(
            expected["input_ids"][200:210],
            greedy(1, logprobs=0),
            state=State.load(tmp_path / "state"),
        )
    row = expected["logits"][209].astype(np.float64)
    reference = row[scored.token_ids[0]] - np.log(np.exp(row).sum())
    assert scored.logprobs[0].logprob == pytest.approx(reference, abs=0.2)


def test_the_bodies_run_on_releases_that_ignore_overloads(exported, upstream, monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.26.0")
    expected = upstream("hybrid")
    with Generator(exported("hybrid"), "portable", 1) as generator:
        assert error(generator.logits(expected["input_ids"][:9]), expected["logits"][:9]) < 1e-4


def test_other_providers_run_on_copies_of_the_state(exported, upstream, monkeypatch):
    monkeypatch.setattr(local, "make_runner", CopyingRunner)
    expected = upstream("hybrid")
    with Generator(exported("hybrid"), "portable", 1) as generator:
        results = generator.generate(["x" * 70, expected["prompt_ids"]], [greedy(3), greedy(48)])
    assert results[1].token_ids == expected["greedy_ids"].tolist()


@pytest.mark.parametrize("name", ["mamba2", "hybrid"])
def test_cached_and_preempted_replies_equal_a_cold_run(exported, upstream, name, device):
    system = bytes(upstream(name)["input_ids"].tolist() * 2)[:480].decode()
    prompts = [system + question for question in ("\nimport ", "\tclass A", "#\ndef f(")]
    with Generator(exported(name), device, 1, limits=Limits(cache_bytes=0)) as cold:
        expected = [cold.generate(prompt, greedy(30)).text for prompt in prompts]
        prompts.append(prompts[2] + expected[2] + "\n    return ")
        expected.append(cold.generate(prompts[3], greedy(30)).text)
        expected += [cold.generate(prompt, greedy(200)).text for prompt in ("def ", "class ")]
        state = cold.prefill("x" * 65).tensors
    with Generator(exported(name), device, 1) as warm:
        results = [warm.generate(prompt, greedy(30)) for prompt in prompts]
        assert warm.statistics().cache_hits == 2
    assert [result.usage.cached_tokens for result in results] == [0, 0, 480, 517]
    assert [result.text for result in results] == expected[:4]

    page = sum(t.nbytes for key, t in state.items() if key.endswith((".key", ".value")))
    slot = sum(t.nbytes for t in state.values()) - page
    if page:
        limits = Limits(max_sequences=2, state_bytes=4 * slot)
        length = 64 * (2 * slot // page) - 10
        with Generator(exported(name), device, 1, limits=limits) as tight:
            results = tight.generate(["def ", "class "], greedy(length))
            assert tight.statistics().preemptions > 0
            assert tight.statistics().pages_used == 0
        assert [result.text[:200] for result in results] == [e[:length] for e in expected[4:]]


@pytest.mark.parametrize("name", ["mamba2", "hybrid"])
@pytest.mark.parametrize("device", ["cpu", "portable", CUDA])
def test_nan_fails_alone_and_leaves_nothing_in_its_slot_or_pages(exported, name, device):
    with Generator(exported(name), device, 1, limits=Limits(max_sequences=1)) as generator:
        fresh = generator.generate("d", greedy(8))
        state = generator.prefill("import os\n" * 9)
        spoilt = {key: np.full_like(tensor, np.nan) for key, tensor in state.tensors.items()}
        bad = generator.submit(
            "x" * 20, greedy(8), state=dataclasses.replace(state, tensors=spoilt)
        )
        after = generator.submit("d", greedy(8))
        with pytest.raises(InferenceError, match="not finite"):
            bad.result()
        assert after.result() == fresh
        with pytest.raises(InferenceError, match="not finite"):
            generator.prefill("x" * 20, state=dataclasses.replace(state, tensors=spoilt))
        assert generator.generate("import os\n" * 9 + "x" * 20, greedy(1)).token_ids


@pytest.mark.parametrize("name", ["mamba2", "hybrid"])
def test_a_saved_state_continues_and_forks_in_another_generator(exported, name, device, tmp_path):
    start = "class Reader:\n    def __init__(self, path):\n        self.path = path\n\n    def "
    with Generator(exported(name), device, 1) as generator:
        first = generator.generate(start, greedy(10), keep_state=True)
        first.state.save(tmp_path / "state")
        endings = ["", "\n\nimport "]
        expected = generator.generate([start + first.text + end for end in endings], greedy(12))
    with Generator(exported(name), device, 1) as generator:
        state = State.load(tmp_path / "state")
        forks = generator.generate(endings, greedy(12), state=state)
        single = generator.generate("ef ", greedy(4), state=generator.prefill("d"))
        assert single.text == generator.generate("def ", greedy(4)).text
    assert bytes(state.token_ids).decode() == start + first.text
    assert [fork.text for fork in forks] == [result.text for result in expected]
    assert forks[0].usage.cached_tokens == len(start) + 9


def test_only_calls_with_the_same_salt_share_the_cache(generator):
    prompt = "# A prompt that no other test sends.\n"
    results = [generator.generate(prompt, greedy(1), cache_salt=s) for s in ("a", None, "", "a")]
    assert [result.usage.cached_tokens for result in results] == [0, 0, 0, len(prompt)]
    with pytest.raises(InputError, match="cache_salt must be a string"):
        generator.generate(prompt, cache_salt=7)


def test_another_models_state_is_refused(generator, exported):
    state = generator.prefill("import os")
    with pytest.raises(InputError, match="different model"):
        Generator(exported("mamba3_siso"), "cpu", 1).generate("", state=state)
    with pytest.raises(InputError, match="do not fit"):
        generator.generate("", state=dataclasses.replace(state, tensors={}))


def test_logprobs_match_upstreams_logits(generator, upstream):
    ids, logits = upstream("mamba2")["input_ids"], upstream("mamba2")["logits"].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    sampling = Sampling(max_tokens=1, temperature=3, seed=0, logprobs=3, prompt_logprobs=0)
    result = generator.generate(ids, sampling)
    scores = [entry.logprob for entry in result.prompt_logprobs]
    np.testing.assert_allclose(scores, expected[np.arange(332), ids[1:]], atol=1e-3)
    [entry] = result.logprobs
    assert entry.logprob == pytest.approx(expected[-1, entry.token_id], abs=1e-3)
    assert [top.token for top in entry.top] == [bytes([t]) for t in np.argsort(-expected[-1])[:3]]


def test_a_seeded_reply_is_the_same_alone_and_among_other_threads(generator):
    samplings = [Sampling(max_tokens=24, temperature=1, top_p=0.95, seed=s) for s in range(6)]
    alone = [generator.generate("def ", sampling).text for sampling in samplings]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda s: generator.generate("def ", s).text, samplings))
    assert together == alone
    assert len(set(alone)) == 6


def test_a_stop_string_ends_the_reply_streamed_or_not(generator):
    whole = generator.generate("def ", greedy(40)).text
    sampling = greedy(40, stop=whole[12:17])
    chunks = list(generator.stream("def ", sampling))
    result = generator.generate("def ", sampling)
    assert "".join(c.text for c in chunks) == result.text == whole[: whole.index(whole[12:17])]
    assert chunks[-1].finish_reason == result.finish_reason == "stop"
    assert chunks[-1].usage.completion_tokens == len(chunks)


def test_replies_fit_a_json_schema(generator):
    fields = {"name": {"type": "string", "maxLength": 8}, "size": {"enum": [3, "large"]}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    result = generator.generate(
        "x = ", Sampling(n=4, seed=0, json_schema=schema | {"type": "object"})
    )
    for reply in result.replies:
        value = json.loads(reply.text)
        assert (reply.finish_reason, value.keys()) == ("stop", fields.keys())
        assert len(value["name"]) <= 8
        assert value["size"] in (3, "large")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        ([1, 256], {}, r"256 is outside the vocabulary \(0 to 255\)"),
        ([-1], {}, "outside the vocabulary"),
        ([2**70], {}, "flat list of token ids"),
        ([1.5], {}, "flat list of token ids"),
        (None, {}, "flat list of token ids"),
        (Chat([{"role": "user", "content": "hi"}]), {}, "no chat template"),
        ("a", {"logit_bias": {256: 1}}, "logit_bias names token 256"),
        ("a", {"json_schema": {"type": "colour"}}, "json_schema cannot be used"),
        ("a", {"json_schema": {"$ref": "#/absent"}}, "json_schema cannot be used"),
        ("a", {"json_schema": {"$ref": "#"}}, "json_schema cannot be followed"),
    ],
)
def test_a_bad_request_is_refused_before_it_is_queued(generator, prompt, options, message):
    with pytest.raises(InputError, match=message):
        generator.stream(prompt, Sampling(**options))


def test_options_that_leave_no_token_are_the_callers_error(generator):
    with pytest.raises(InputError, match="no token to choose"):
        generator.generate("a", greedy(4, json_schema={"const": 1}, logit_bias={49: -np.inf}))


def test_a_huge_text_is_refused_after_reading_little_of_it(exported, monkeypatch):
    with Generator(exported("mamba2"), "cpu", 1, limits=Limits(max_prompt_tokens=40_000)) as opened:
        encode, read = opened.tokenizer.encode, []
        monkeypatch.setattr(
            opened.tokenizer, "encode", lambda text, **_: read.append(len(text)) or encode(text)
        )
        with pytest.raises(InputError, match="far over the limit of 40000 tokens"):
            opened.submit("a" * 4_000_000)
        assert sum(read) < 100_000
        with opened.submit("a" * 40_000) as request:
            assert len(request.prompt_ids) == 40_000


def test_the_metadata_gives_defaults_end_tokens_padding_template_and_context(
    exported, generator, tmp_path
):
    folder = with_metadata(
        exported("mamba2"),
        tmp_path / "chat",
        defaults=GenerationDefaults(temperature=0),
        end_tokens=(ord("("),),
        token_count=128,
        context_limit=60,
        chat_template="{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}",
        special_tokens={"bos_token": "    def "},
    )
    whole = generator.generate("    def __in", greedy(48))
    with Generator(folder, "cpu", 1) as chat:
        reply = chat.generate(Chat([{"role": "user", "content": "__in"}]))
        assert (reply.text, reply.finish_reason) == (whole.text.partition("(")[0], "stop")
        assert reply.token_ids[-1] == ord("(")
        reply = chat.generate("    def __in", Sampling(max_tokens=999, ignore_end_tokens=True))
        assert (reply.text, reply.finish_reason) == (whole.text, "length")
        hot = chat.generate("a", Sampling(temperature=1e3, seed=0, ignore_end_tokens=True))
        assert 100 < max(hot.token_ids) < 128
        assert chat.logits("a" * 60).shape == (60, 256)
        with pytest.raises(
            InputError, match="has 60 tokens and the model's context has room for 59"
        ):
            chat.generate("a" * 60)


def test_without_a_tokenizer_only_token_ids_work(exported, generator, tmp_path):
    with Generator(
        with_metadata(exported("mamba2"), tmp_path / "m", tokenizer=None), "cpu"
    ) as bare:
        assert (
            bare.generate([100], greedy(5)).token_ids
            == generator.generate("d", greedy(5)).token_ids
        )
        with pytest.raises(InputError, match="--tokenizer"):
            bare.generate("d")


def test_a_bf16_export_is_refused_by_the_cpu_provider_with_the_fix(exported, tmp_path):
    with pytest.raises(ModelError, match="--dtype fp32"):
        Generator(with_metadata(exported("mamba2"), tmp_path / "m", dtype="bf16"), "cpu:nodes")


def test_a_full_queue_refuses_and_a_reader_that_leaves_frees_its_slot(exported):
    limits = Limits(max_sequences=1, max_waiting=1)
    with Generator(exported("mamba2"), "cpu", 1, limits=limits) as generator:
        stream = generator.stream("def ", ENDLESS)
        next(stream)
        queued = generator.submit("class ", greedy(3))
        assert (generator.statistics().running, generator.statistics().waiting) == (1, 1)
        with pytest.raises(OverloadedError):
            generator.submit("import ")
        del stream
        assert len(queued.result().token_ids) == 3
        assert len(generator.generate(list("abcde"), greedy(2))) == 5
        assert generator.statistics().running == 0
        unfinished = generator.submit("def ", ENDLESS)
    assert unfinished.result().finish_reason == "cancelled"
    with pytest.raises(SsmrtError, match="closed"):
        generator.submit("def ")


def test_asyncio_reads_chunks_and_cancels_with_its_task(generator):
    async def converse():
        endless = generator.submit("def ", ENDLESS)
        task = asyncio.create_task(endless.result_async())
        text = "".join([chunk.text async for chunk in generator.submit("def ", greedy(9))])
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return text, endless.cancelled

    assert asyncio.run(converse()) == (generator.generate("def ", greedy(9)).text, True)


def test_a_dropped_generator_finishes_its_requests_and_then_its_thread(exported):
    others = set(threading.enumerate())
    request = Generator(exported("mamba2"), "cpu", 1).submit("def ", greedy(50))
    gc.collect()
    assert len(request.result().token_ids) == 50
    for thread in set(threading.enumerate()) - others:
        thread.join(30)
        assert not thread.is_alive()


def test_a_dropped_request_stops_and_a_result_can_be_asked_for_twice(exported):
    with Generator(exported("mamba2"), "cpu", 1, limits=Limits(max_sequences=1)) as generator:
        endless = generator.submit("a", ENDLESS)
        next(endless)
        del endless
        request = generator.submit("a", greedy(5))
        assert request._channel.finished.wait(60)
        assert len(request.result().token_ids) == 5
        assert request.result() == asyncio.run(request.result_async())


def test_a_forked_process_is_refused_rather_than_left_waiting(generator, monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: 0)
    with pytest.raises(SsmrtError, match="open a Generator in each process"):
        generator.generate("a")


def test_it_needs_neither_torch_nor_onnx_and_exits_cleanly_in_mid_reply(exported):
    script = (
        "import sys; from ssmrt.runtime import *\n"
        "request = Generator(sys.argv[1], 'cpu', 1).submit('def ', Sampling(max_tokens=None))\n"
        "next(request); print({'torch', 'onnx'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, exported("mamba2")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "set()\n", "")
