"""The C API's sequences against `Generator`, whose portable path shares no code with them."""

import dataclasses
import math
import random
import stat

import numpy as np
import pytest

from ssmrt.runtime import Chat, Generator, Limits, Sampling, State
from ssmrt.runtime.format.metadata import GenerationDefaults, GenerationRules
from tests.models import tiny_transformers
from tests.runtime.embedded import c_api
from tests.runtime.embedded.c_api import CError, Context, Model
from tests.runtime.test_stored import STORED
from tests.runtime.variants import with_metadata

HYBRID = STORED / "0.1" / "fp32"
PROMPT = [i * 7 % 64 for i in range(70)]


@pytest.fixture(params=["cpu", "mock", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    from ssmrt.export import export_checkpoint

    folder = tmp_path_factory.mktemp("attention")
    tiny_transformers.save("llama", folder / "checkpoint")
    export_checkpoint(folder / "checkpoint", folder / "limited")
    with_metadata(folder / "limited", folder / "export", context_limit=None)
    return folder / "export"


@pytest.fixture(params=["hybrid", "attention", "recurrent"])
def folder(request):
    if request.param == "attention":
        return request.getfixturevalue("attention")
    return HYBRID if request.param == "hybrid" else STORED / "0.2" / "fp32"


def python(folder):
    return Generator(folder, "portable", 1, limits=Limits(cache_bytes=0))


def refused(status, match):
    return pytest.raises(CError, match=match, check=lambda error: error.status == status)


def test_any_order_of_calls_gives_the_logits_of_the_tokens(folder, device, tmp_path):
    """Forks share pages, replies stop while a step runs ahead, and files replace sequences."""
    context, draw = Context(Model(folder, device), slots=5), random.Random(0)
    vocabulary, sequences = context.model.info.token_count, []

    def some_tokens():
        return draw.choices(range(vocabulary), k=draw.choice([1, 2, 30, 64, 65]))

    def reply_to(sequence):
        left = iter(range(draw.randint(0, 3), -1, -1))
        fields = {"max_tokens": draw.randint(0, 5), "seed": draw.getrandbits(64)}
        return sequence.request(lambda _: next(left) == 0, **fields)

    with python(folder) as generator:
        for _ in range(120):
            if not sequences or (len(sequences) < 4 and draw.random() < 0.3):
                forks = sequences and draw.random() < 0.8
                made = draw.choice(sequences).fork() if forks else context.sequence(some_tokens())
                sequences.append(made)
            chosen = draw.sample(sequences, draw.randint(1, len(sequences)))
            match draw.choice(["append", "generate", "logits", "truncate", "file", "release"]):
                case "append" if len(chosen[0].tokens) < 150:
                    chosen[0].append(some_tokens())
                case "generate":
                    requests = [reply_to(each) for each in chosen]  # which own the callbacks
                    c_api.generate(requests)
                case "truncate":
                    chosen[0].truncate(draw.randint(1, len(chosen[0].tokens)))
                case "file":
                    loaded = context.load(chosen[0].save(tmp_path / "state"))
                    assert loaded.tokens == chosen[0].tokens
                    sequences[sequences.index(chosen[0])] = loaded
                    chosen[0].release()
                case "release":
                    sequences.remove(chosen[0])
                    chosen[0].release()
                case _:
                    expected = [generator.logits(each.tokens)[-1, :vocabulary] for each in chosen]
                    np.testing.assert_allclose(c_api.logits(*chosen), expected, atol=2e-3)


SAMPLINGS = [
    {"temperature": 0},
    {"seed": 1},
    {"seed": 2, "temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01},
    {"seed": 3, "repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.3},
]


def test_a_batch_gives_each_request_pythons_reply(device):
    context, prompts = Context(Model(HYBRID, device)), [PROMPT * 3, PROMPT * 2, PROMPT[:1], PROMPT]
    fields = [{"max_tokens": 9 + at, **each} for at, each in enumerate(SAMPLINGS)]
    sequences = [context.sequence(prompt) for prompt in prompts]
    c_api.generate([each.request(**own) for each, own in zip(sequences, fields, strict=True)])
    with python(HYBRID) as generator:
        for sequence, prompt, own in zip(sequences, prompts, fields, strict=True):
            assert sequence.tokens == prompt + generator.generate(prompt, Sampling(**own)).token_ids


@pytest.mark.parametrize("weights", ["fp32", "int4"])
@pytest.mark.parametrize("fields", SAMPLINGS)
def test_a_reply_that_is_stopped_after_each_token_goes_on_as_the_same(weights, fields, device):
    context = Context(Model(STORED / "0.1" / weights, device))
    fields = {"max_tokens": 12, "ignore_end_tokens": True, **fields}
    whole, _ = context.sequence(PROMPT).generate(**fields)
    stopped, single = context.sequence(PROMPT), context.sequence(PROMPT)
    for token in whole:
        assert stopped.generate(on_token=lambda _: True, **fields) == ([token], c_api.STOPPED)
        assert single.generate(**fields | {"max_tokens": 1}) == ([token], c_api.LENGTH)


RULES = [
    GenerationRules(no_repeat_ngram_size=2, banned_first=(*range(0, 64, 2),), max_new_tokens=30),
    GenerationRules(min_new_tokens=9, sequence_bias=(((5,), 3.0), ((5, 6), 9.0)), max_length=99),
    GenerationRules(banned_sequences=((1,), *((t, 3 * t % 64) for t in range(64))), min_length=80),
]


@pytest.mark.parametrize("rules", [GenerationRules(), *RULES])
def test_the_checkpoints_settings_and_rules_apply(rules, device, tmp_path):
    defaults = GenerationDefaults(temperature=1.7, top_k=30, top_p=0.95, min_p=0.001)
    ends = (*range(10, 16),)
    with_metadata(HYBRID, tmp_path / "model", rules=rules, defaults=defaults, end_tokens=ends)
    context = Context(Model(tmp_path / "model", device))
    with python(tmp_path / "model") as generator:
        for seed in range(6):
            expected = generator.generate(PROMPT, Sampling(seed=seed))
            reason = c_api.END if expected.finish_reason == "stop" else c_api.LENGTH
            assert context.sequence(PROMPT).generate(seed=seed) == (expected.token_ids, reason)


def test_a_mask_may_change_between_tokens(device):
    mask, allowed = np.zeros(8, np.uint8), iter([7, 3, 60, 0])

    def allow_next(_):
        mask[:] = np.packbits(np.arange(64) == next(allowed, -1), bitorder="little")
        return 0

    allow_next(None)
    sequence = Context(Model(HYBRID, device)).sequence(PROMPT)
    with refused(c_api.FAILED, "leave no token"):
        sequence.generate(on_token=allow_next, allowed=mask.ctypes.data, ignore_end_tokens=1)
    assert sequence.tokens == [*PROMPT, 7, 3, 60, 0]


@pytest.mark.parametrize("length", [1, 2, 65, 66, 140])
def test_python_and_c_open_each_others_files(folder, length, device, tmp_path):
    context = Context(Model(folder, device))
    prompt = [i * 7 % context.model.info.token_count for i in range(length)]
    greedy = {"temperature": 0, "max_tokens": 8, "ignore_end_tokens": True}
    with python(folder) as generator:
        expected, theirs = generator.generate(prompt, Sampling(**greedy)), generator.prefill(prompt)
        ours = State.load(context.sequence(prompt).save(tmp_path / "c.state"))
        assert (
            generator.generate([], Sampling(**greedy), state=ours).token_ids == expected.token_ids
        )
    assert (ours.token_ids, ours.tensors.keys()) == (theirs.token_ids, theirs.tensors.keys())
    for name, tensor in theirs.tensors.items():
        np.testing.assert_allclose(ours.tensors[name], tensor, atol=1e-3)

    # Other tokens with the same tensors show that the tensors are used, and not computed again.
    dataclasses.replace(theirs, token_ids=(*[0] * (length - 1), prompt[-1])).save(tmp_path / "py")
    assert context.load(tmp_path / "py").generate(**greedy)[0] == expected.token_ids


@pytest.mark.parametrize("name", ["fp32", "int4"])
def test_a_state_from_0_1_loads(name, device):
    stored = np.load(STORED / "0.1" / "expected.npz")
    sequence = Context(Model(STORED / "0.1" / name, device)).load(STORED / "0.1" / f"{name}.state")
    [found], expected = c_api.logits(sequence), stored[name][15]
    assert np.linalg.norm(found - expected) < {"fp32": 1e-4, "int4": 5e-2}[name] * np.linalg.norm(
        expected
    )


@pytest.mark.parametrize("gpu", ["mock", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bf16_state_is_saved_as_fp32(gpu, tmp_path):
    model = Model(HYBRID, gpu)
    exact = State.load(Context(model).sequence(PROMPT).save(tmp_path / "exact"))
    rounded = State.load(
        Context(model, state_type=16).load(tmp_path / "exact").save(tmp_path / "b")
    )
    assert any((rounded.tensors[name] != each).any() for name, each in exact.tensors.items())
    for name, tensor in exact.tensors.items():
        np.testing.assert_allclose(rounded.tensors[name], tensor, rtol=2**-8)


def test_a_chat_stays_in_the_file_until_the_tokens_change(tmp_path):
    deep = {"a": [[[[[[{"b": "é"}]]]]]], "tensors": 1}
    chat = Chat([{"role": "user", "content": "hi"}], variables=deep)
    dataclasses.replace(State.load(STORED / "0.1" / "fp32.state"), chat=chat).save(tmp_path / "in")
    sequence = Context(Model(HYBRID)).load(tmp_path / "in")
    assert sequence.save(tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()
    assert State.load(sequence.append([1]).save(tmp_path / "out")).chat is None


def test_a_wrong_file_is_refused_by_its_cause_and_takes_no_slot(tmp_path):
    context, good = Context(Model(HYBRID), slots=1), State.load(STORED / "0.1" / "fp32.state")
    data, first = good.to_bytes(), next(iter(good.tensors))
    files = {
        "different model": dataclasses.replace(good, fingerprint="other").to_bytes(),
        "does not fit": dataclasses.replace(good, tensors={first: good.tensors[first]}).to_bytes(),
        "not fit the model": dataclasses.replace(good, token_ids=(64,) * 16).to_bytes(),
        "truncated or damaged": data[:-1],
        "not a saved state": b"",
    }
    for cause, contents in files.items():
        (tmp_path / "state").write_bytes(contents)
        with refused(c_api.FILE_ERROR, cause):
            context.load(tmp_path / "state")
    with refused(c_api.FILE_ERROR, "No such file"):
        context.load(tmp_path / "absent")
    (tmp_path / "state").write_bytes(data[:8] + b"\2" + data[9:])
    with refused(c_api.UNSUPPORTED, "upgrade ssmrt"):
        context.load(tmp_path / "state")
    assert context.sequence().tokens == []


def test_saving_keeps_a_files_permissions_and_its_link(tmp_path):
    sequence, target = Context(Model(HYBRID)).sequence(PROMPT), tmp_path / "private"
    target.touch(0o640)
    (tmp_path / "link").symlink_to(target)
    sequence.save(tmp_path / "link")
    with refused(c_api.FILE_ERROR, "absent/state cannot be written"):
        sequence.save(tmp_path / "absent" / "state")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "private"]
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert list(State.load(target).token_ids) == PROMPT


def test_a_state_that_is_not_finite_fails_its_call_and_is_computed_again(device, tmp_path):
    good = State.load(STORED / "0.1" / "fp32.state")
    spoiled = {name: tensor * math.nan for name, tensor in good.tensors.items()}
    dataclasses.replace(good, tensors=spoiled).save(tmp_path / "state")
    context, greedy = Context(Model(HYBRID, device)), {"temperature": 0, "max_tokens": 5}
    expected = context.load(STORED / "0.1" / "fp32.state").generate(**greedy)
    for fails in (lambda each: each.generate(**greedy), c_api.logits):
        sequence = context.load(tmp_path / "state")
        with refused(c_api.FAILED, "state is not finite"):
            sequence.save(tmp_path / "state")
        with refused(c_api.FAILED, "logits are not finite"):
            fails(sequence)
        assert sequence.generate(**greedy) == expected


def test_the_context_limit_ends_a_reply_and_refuses_more(device, tmp_path):
    with_metadata(HYBRID, tmp_path / "model", context_limit=75, end_tokens=())
    sequence = Context(Model(tmp_path / "model", device)).sequence(PROMPT)
    with refused(c_api.OUT_OF_RANGE, "would have 76 tokens .* room for 75"):
        sequence.append(PROMPT[:6])
    reply, reason = sequence.generate()
    assert (len(reply), reason) == (5, c_api.LENGTH)
    with refused(c_api.OUT_OF_RANGE, "fills the model's context"):
        sequence.generate()


def test_forks_share_pages_and_a_full_context_loses_nothing(device):
    model, greedy = Model(HYBRID, device), {"temperature": 0, "ignore_end_tokens": True}
    assert model.info.page_size == 64
    context = Context(model, slots=3, pages=3)
    first = context.sequence(PROMPT)
    first.generate(max_tokens=0)
    second, third = first.fork(), first.fork()
    with refused(c_api.OUT_OF_MEMORY, "all 3 slots"):
        first.fork()
    second.generate(max_tokens=1, **greedy)  # which copies the one page that is part full
    with refused(c_api.OUT_OF_MEMORY, "raise `pages` from 3"):
        third.generate(max_tokens=1, **greedy)
    first.release()
    with refused(c_api.OUT_OF_MEMORY, "no room for 129 tokens"):
        third.generate(max_tokens=100, **greedy)
    second.release()
    third.generate(max_tokens=170 - len(third.tokens), **greedy)
    assert (
        third.tokens[70:] == Context(model).sequence(PROMPT).generate(max_tokens=100, **greedy)[0]
    )
