"""Drafts, deferred states and padded steps in a context, against the prefill of the same text."""

import random

import numpy as np
import pytest

from benchmarks.batch_steps import Chunk, Steps
from ssmrt.runtime import Generator, InferenceError, Limits, Sampling, State
from ssmrt.runtime.format.metadata import GenerationDefaults, LanguageMetadata, write_metadata
from ssmrt.runtime.native import binding, handles
from tests.runtime.provider.graphs import BF16, FP32, Graph, assert_close, onnx_type
from tests.runtime.provider.test_steps import HYBRID

WIDTH, HEADS, SIZE, VOCABULARY, PAGE = 64, 4, 16, 96, 16
SLOTS, LONGEST = 12, 256


class Model(Graph):
    """A language model with one layer for each of `mixers`."""

    def __init__(self, mixers, dtype):
        super().__init__(dtype=dtype)
        self.inputs, self.presents = {}, []
        ids = self.input("input_ids", np.int64, ["tokens"])
        names = "offsets", "slots", "past_lengths", "logit_rows"
        *self.indices, rows = (self.input(name, np.int32, [name]) for name in names)
        x = self.Gather(self.weight(VOCABULARY, WIDTH) * dtype.type(8), ids)
        for mixer in mixers:
            x = self.Add(x, self.linear(getattr(self, mixer)(self.norm(x, WIDTH)), WIDTH, WIDTH))
        self.Cast(self.linear(self.Gather(x, rows), WIDTH, VOCABULARY), to=onnx_type(FP32))
        self.nodes[-1].output[0] = "logits"

    def write(self, path):
        metadata = LanguageMetadata(
            family="test",
            dtype="fp32" if self.dtype == FP32 else "bf16",
            token_count=VOCABULARY,
            fingerprint="test",
            defaults=GenerationDefaults(),
        )
        outputs = {"logits": (FP32, ["rows", VOCABULARY])} | dict(self.presents)
        return self.save(path, **write_metadata(metadata), declared=outputs)

    def stateful(self, op_type, inputs, pools, indices=None, **attributes):
        names = [f"past.{len(self.nodes)}.{kind}" for kind in pools]
        rows, dtype = ("pages", self.dtype) if indices else ("pool", FP32)
        for name, shape in zip(names, pools.values(), strict=True):
            self.input(name, dtype, [rows, *shape])
        y, *_ = getattr(self, op_type)(
            *inputs, *names, *(indices or self.indices), domain="ai.ssmrt",
            outputs=1 + len(pools), **attributes,
        )  # fmt: skip
        for at, name in enumerate(names, 1):
            self.nodes[-1].output[at] = name.replace("past", "present")
            self.presents.append((self.nodes[-1].output[at], self.inputs[name]))
        return self.Reshape(y, [-1, WIDTH])

    def parts(self, x, *shapes):
        sizes = [int(np.prod(shape)) for shape in shapes]
        parts = self.split(self.linear(x, WIDTH, sum(sizes)), *sizes)
        return [self.Reshape(p, [-1, *shape]) for p, shape in zip(parts, shapes, strict=True)]

    def rates(self, *shape):
        return -self.random.uniform(0.02, 0.5, shape).astype(FP32)

    def conv(self, x, taps=4):
        inputs = self.linear(x, WIDTH, WIDTH), self.weight(WIDTH, taps, dtype=FP32), ""
        return self.stateful("CausalConv1d", inputs, {"conv": (taps - 1, WIDTH)}, activation="silu")

    def long_conv(self, x):
        return self.conv(x, 7)

    def mamba1(self, x):
        x, dt, B, C = self.parts(x, [WIDTH], [WIDTH], [1, SIZE], [1, SIZE])
        inputs = x, dt, self.rates(WIDTH, SIZE), B, C, "", "", ""
        return self.stateful("SelectiveScan", inputs, {"ssm": (WIDTH, SIZE)})

    def mamba2(self, x):
        x, B, C, dt, _ = self.parts(x, [HEADS, SIZE], [2, SIZE], [2, SIZE], [HEADS], [4])
        inputs = x, dt, self.rates(HEADS), B, C, "", "", ""
        return self.stateful("SSDScan", inputs, {"ssm": (HEADS, SIZE, SIZE)})

    def mamba3(self, x, rank=1):
        shapes = [HEADS, SIZE], [rank, 1, SIZE], [rank, 1, SIZE], [1, 8], *[[HEADS]] * 4
        x, B, C, angles, dt, A, trap, _ = self.parts(x, *shapes)
        biases = (self.weight(HEADS, rank, SIZE, dtype=FP32) for _ in "BC")
        pools = {
            "angle": (HEADS, 8),
            "ssm": (HEADS, SIZE, SIZE),
            "k": (rank, HEADS, SIZE),
            "x": (HEADS, SIZE),
        }
        return self.stateful(
            "Mamba3Scan", (x, dt, A, trap, angles, B, C, *biases, *[""] * 7), pools
        )

    def mimo(self, x):
        return self.mamba3(x, 2)

    def delta(self, x, gate=(HEADS,)):
        shapes = [2, SIZE], [2, SIZE], [HEADS, SIZE], gate, [HEADS], [8 - (HEADS + gate[-1]) % 8]
        inputs = *self.parts(x, *shapes)[:-1], self.rates(HEADS), ""
        return self.stateful("GatedDeltaRule", inputs, {"ssm": (HEADS, SIZE, SIZE)}, beta_sigmoid=1)

    def kda(self, x):
        return self.delta(x, (HEADS, SIZE))

    def attention(self, x):
        if "block_table" not in self.inputs:
            self.input("block_table", np.int32, ["sequences", "table"])
        return self.stateful(
            "CachedAttention",
            self.parts(x, [HEADS, SIZE], [2, SIZE], [2, SIZE]),
            dict.fromkeys(["key", "value"], (2, PAGE, SIZE)),
            ["offsets", "past_lengths", "block_table", np.float32([1, 0.1, 0.01])],
        )

    def experts(self, x):
        weights = self.weight(4, 2 * WIDTH, WIDTH), self.weight(4, WIDTH, WIDTH)
        routing = self.Cast(self.linear(x, WIDTH, 4), to=onnx_type(FP32))
        return self.MoE(x, routing, *weights, top_k=4, domain="ai.ssmrt")


MODELS = {
    "mamba1": ("conv", "mamba1"),
    "mamba2": ("conv", "mamba2", "attention", "experts"),
    "mamba3": ("mamba3", "mimo"),
    "delta": ("conv", "delta", "kda"),
    "lfm": ("long_conv", "attention"),
    "attention": ("attention",),
}


def open_steps(tmp_path, name, device, dtype=FP32):
    path = tmp_path / "model.onnx"
    if not path.exists():
        Model(MODELS[name], dtype).write(path)
    return Steps(path, device, SLOTS, LONGEST)


def row_bytes(info, kind, dtype):
    pools = [pool for pool in info.pools[: info.pool_count] if pool.first_axis == kind]
    size = dtype.itemsize if kind == binding.PAGES else 4
    return size * sum(int(np.prod(pool.row_shape[: pool.row_rank])) for pool in pools)


def fork(steps, source, target, length, on_device, dtype):
    context = steps.context
    context.truncate(source, length)
    copies = [(binding.PAGES, steps.pages[source], steps.pages[target])]
    if on_device:
        snapshot = handles.Snapshot(context)
        snapshot.save(source)
        snapshot.restore(target)
    else:
        copies.append((binding.SLOTS, [source], [target]))
    for kind, sources, targets in copies:
        if size := row_bytes(steps.info, kind, dtype):
            rows = [np.empty(size, np.uint8) for _ in sources]
            context.read(kind, sources, rows)
            context.write(kind, targets, rows)


@pytest.mark.parametrize(
    ("dtype", "options"), [(FP32, ""), (FP32, ",defer_state=1"), (BF16, ",defer_state=2")]
)
@pytest.mark.parametrize("name", MODELS)
def test_any_schedule_gives_the_logits_of_a_prefill(name, dtype, options, device, tmp_path):
    steps = open_steps(tmp_path, name, device + options, dtype)
    whole = open_steps(tmp_path, name, "ssmrt:host,defer_state=0", dtype)
    draw, texts = random.Random(name + options), [[] for _ in range(SLOTS)]
    most, found, expected = 1 + steps.info.max_drafts, [], []
    for _ in range(70):
        chunks, prefills = [], draw.random() < 0.3
        for slot in draw.sample(range(SLOTS), draw.choice([1, 2, 2, 3, 3, 9])):
            if len(texts[slot]) > LONGEST - 40:
                texts[slot] = []
            length = draw.choice([1, 1, 1, 2, 5, most, draw.randint(9, 40) if prefills else 1])
            drafts = draw.choice([0, length - 1, length // 2]) if length <= most else 0
            tokens = draw.choices(range(VOCABULARY), k=length)
            chunks.append(Chunk(slot, len(texts[slot]), tokens, drafts))
        for chunk, logits in zip(chunks, steps.logits(chunks), strict=True):
            text = texts[chunk.slot] + chunk.tokens
            row = draw.randint(0, chunk.drafts)
            texts[chunk.slot] = text[: len(text) - chunk.drafts + row]
            found.append(logits[row])
            expected.append(whole.logits([Chunk(0, 0, texts[chunk.slot])])[0][0])
        source, target = draw.sample(range(SLOTS), 2)
        if texts[source] and draw.random() < 0.3:
            fork(steps, source, target, len(texts[source]), draw.random() < 0.5, dtype)
            texts[target] = list(texts[source])
    assert_close(found, expected, 1e-4 if dtype == FP32 else 0.15)
    assert_close([np.array(found)], [np.array(expected)], 2.5e-2)


def test_verify_steps_of_uneven_lengths_and_mixed_steps_replay(device, tmp_path):
    steps, lengths = open_steps(tmp_path, "mamba2", device), [0] * SLOTS
    whole = open_steps(tmp_path, "mamba2", "ssmrt:host")

    def replays(*sizes):
        before = steps.model.compiled.replays
        chunks = [
            Chunk(slot, lengths[slot], [slot + 1] * size, (size - 1) * (size <= 8))
            for slot, size in enumerate(sizes)
        ]
        for chunk, logits in zip(chunks, steps.logits(chunks), strict=True):
            lengths[chunk.slot] += len(chunk.tokens) - chunk.drafts
            text = [chunk.slot + 1] * lengths[chunk.slot]
            assert_close(logits[:1], whole.logits([Chunk(0, 0, text)])[0], 1e-4)
        return steps.model.compiled.replays > before

    for _ in range(4):  # scratch memory grows at first
        replays(5, 2, 4)
    assert replays(1, 5, 5)
    is_padded = device != "ssmrt:host"
    assert replays(8, 1, 6) == is_padded
    for _ in range(5):
        replays(1, 1, 35)
    assert replays(37, 1, 1) == replays(1, 33, 1) == is_padded


def test_drafts_that_cannot_be_undone_are_refused_and_nothing_changes(device, tmp_path):
    steps = open_steps(tmp_path, "delta", device)
    assert steps.info.max_drafts == 7 and steps.info.ring_bytes > 0
    steps.logits([Chunk(0, 0, list(range(10)))])
    [verified] = steps.logits([Chunk(0, 10, [10, 11, 12, 13], 3)])
    for chunks, message in [
        ([Chunk(0, 10, [1])], "11 tokens and 3 drafts, so its length cannot be 10"),
        ([Chunk(0, 15, [1])], "its length cannot be 15"),
        ([Chunk(0, 11, [1, 2], 2)], "output_rows must be from 0 to length"),
        ([Chunk(0, 11, [1, 2], -1)], "drafts must be from 0"),
        ([Chunk(0, 11, [1] * 9, 1)], "at most 1 \\+ the model's max_drafts"),
        ([Chunk(0, 11, [1] * 20), Chunk(1, 0, [VOCABULARY])], "outside the 96 rows"),
        ([Chunk(0, 11, [1]), Chunk(0, 12, [1, 2], 1)], "0 is repeated"),
    ]:
        with pytest.raises(InferenceError, match=message):
            steps.logits(chunks)
    with pytest.raises(InferenceError, match="slot 0 has drafts"):
        handles.Snapshot(steps.context).save(0)
    with pytest.raises(InferenceError, match="its length cannot be 3"):
        steps.context.truncate(0, 3)
    assert_close(steps.logits([Chunk(0, 13, [13])])[0], verified[3:], 1e-4)


def test_the_engine_forks_saves_and_resumes_deferred_states(device, tmp_path):
    def conversations(options, **limits):
        greedy = Sampling(max_tokens=13, temperature=0, ignore_end_tokens=True)
        with Generator(HYBRID, device + options, 1, limits=Limits(**limits)) as generator:
            requests = [generator.submit([slot + 1] * (3 + 7 * slot), greedy) for slot in range(3)]
            replies = [request.result().token_ids for request in requests]
            cached = generator.generate([1] * 3 + replies[0] + list(range(12)), greedy)
            kept = generator.generate([5, 6, 7], greedy, keep_state=True)
            kept.state.save(tmp_path / "state")
            resumed = generator.generate([8, 9], greedy, state=State.load(tmp_path / "state"))
        return [*replies, cached.token_ids, resumed.token_ids]

    plain = conversations(",defer_state=0", draft_tokens=0, cache_bytes=0)
    assert conversations(",defer_state=1") == plain
