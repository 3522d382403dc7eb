"""An exact stand-in for the packed graph, whose logits depend on every token that it has read.

Its slot holds a running hash and its pages hold the tokens, so any slip in the engine's handling
of state changes the reply, with no rounding to blur it.
"""

import zlib
from array import array

import numpy as np

from ssmrt.runtime import InferenceError, Request, Sampling, StateSpec
from ssmrt.runtime.engine.cache.capacity import Capacity, Footprint
from ssmrt.runtime.engine.cache.rows import row_bytes
from ssmrt.runtime.engine.core import EngineCore
from ssmrt.runtime.engine.runners.ort import FeedingRunner
from ssmrt.runtime.engine.runners.ort_pools import HostPool, PoolGroup
from ssmrt.runtime.engine.sequence import Sequence, SequenceGroup
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.format.signature import PackedLayout, check_packed
from ssmrt.runtime.native.binding import NOT_SAMPLED
from ssmrt.runtime.types.request import Producer

KINDS = ["recurrent", "hybrid", "attention"]
TOKENS, VOCABULARY, PAGE_SIZE = 30, 32, 8
CRASHES, GIVES_NAN = 30, 31
"""Padding rows, which are never sampled; as inputs they break the step or the sequence."""

METADATA = LanguageMetadata(family="toy", dtype="fp32", token_count=TOKENS, fingerprint="toy")
_MODULUS = 1_000_003


def _logits(kind, running_hash, tokens):
    seed = running_hash if kind != "attention" else 0.0
    if kind != "recurrent":
        seed += zlib.crc32(np.asarray(tokens, np.float32).tobytes()) % _MODULUS
    logits = np.sin(seed * np.arange(1, VOCABULARY + 1)).astype(np.float32)
    logits[TOKENS:] = 100
    return logits * np.nan if GIVES_NAN in tokens[-1:] else logits


def _advance(running_hash, token):
    return np.nan if token == GIVES_NAN else (running_hash * 31 + token + 1) % _MODULUS


def logits_after(kind, tokens):
    running_hash = 0.0
    for token in tokens:
        running_hash = _advance(running_hash, token)
    return _logits(kind, running_hash, list(tokens))


def greedy(kind, prompt, count):
    """The reply to `prompt`, computed from the tokens alone."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(kind, tokens)[:TOKENS].argmax()))
    return tokens[len(prompt) :]


class ToyRunner(FeedingRunner):
    def __init__(self, kind, layout, capacity):
        super().__init__(layout, TOKENS)
        self.kind, self.layout = kind, layout
        self.slots = PoolGroup([HostPool(spec, capacity.slots) for spec in layout.slot_states])
        self.pages = PoolGroup([HostPool(spec, capacity.pages) for spec in layout.paged_states])
        self.steps = []

    def run(self, feeds):
        pools = {pool.spec.past: pool.array for pool in (*self.slots.pools, *self.pages.pools)}
        check_packed(self.layout, feeds | pools)
        self.steps.append(np.diff(feeds["offsets"]).tolist())
        rows = {}
        for at, (slot, past) in enumerate(zip(feeds["slots"], feeds["past_lengths"], strict=True)):
            running_hash = float(pools["past.0.ssm"][slot, 0]) if past and self.slots.pools else 0.0
            for position, row in enumerate(range(*feeds["offsets"][at : at + 2]), past):
                seen = [token := int(feeds["input_ids"][row])]
                running_hash = _advance(running_hash, token)
                if self.pages.pools:
                    keys, table = pools["past.1.key"], feeds["block_table"][at]
                    keys[table[position // PAGE_SIZE], 0, position % PAGE_SIZE] = token
                    seen = keys[table].ravel()[: position + 1].tolist()
                if row in feeds["logit_rows"]:
                    rows[row] = _logits(self.kind, running_hash, seen)
            if self.slots.pools:
                pools["past.0.ssm"][slot] = running_hash
        if CRASHES in feeds["input_ids"]:
            raise InferenceError("the step crashed")
        return np.stack([rows[row] for row in feeds["logit_rows"]])


class GpuLike:
    """Lets a runner take drafts and run ahead, by a GPU's rules on what may be read and when."""

    depth = 1

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.last, self._hashes = None, {}

    def submit(self, step):
        rows = []
        for sequence, start, length, wanted, drafts in step.chunks:
            tokens = [*sequence.tokens[start : start + length], *drafts]
            if sequence in (step.previous or ()):
                assert not any(chunk.drafts for chunk in self.last.chunks)
                tokens = [max(self.last.samples[step.previous[sequence]][0], 0)]
            self._undo(sequence.slot, start)
            own = [self._token(sequence, token, at) for at, token in enumerate(tokens, start)]
            self._hashes[sequence.slot] = {at: h for at, (_, h) in enumerate(own, start + 1)}
            rows += [logits for logits, _ in own[len(own) - wanted :]]
        self.last = _GpuLikeStep(self, step.chunks, rows)
        return self.last

    def read_slot(self, slot, length):
        self._undo(slot, length)
        return super().read_slot(slot, length)

    def restore_slot(self, slot, saved):
        self._hashes.pop(slot, None)
        super().restore_slot(slot, saved)

    def _undo(self, slot, length):
        if (hashes := self._hashes.pop(slot, None)) and length and self.slots.pools:
            self.slots.pools[0].array[slot] = hashes[length]

    def _token(self, sequence, token, position):
        indices = {"offsets": [0, 1], "slots": [sequence.slot], "past_lengths": [position]}
        indices |= {"logit_rows": [0]} | (
            {"block_table": [sequence.pages]} if sequence.pages else {}
        )
        feeds = {name: np.array(values, np.int32) for name, values in indices.items()}
        [logits] = self.run(feeds | {"input_ids": np.array([token])})
        return logits, self.slots.pools and self.slots.pools[0].array[sequence.slot].copy()


class GpuLikeRunner(GpuLike, ToyRunner):
    pass


class _GpuLikeStep:
    def __init__(self, runner, chunks, rows):
        self.runner, self.chunks, self.rows, self.is_kept = runner, chunks, rows, False

    def sample(self, samplings):
        assert self.runner.last is self
        self.samples, row = [], 0
        for (_, start, length, rows, drafts), params in zip(self.chunks, samplings, strict=True):
            row += rows
            each = [params, *params.after_drafts(drafts)] if params else [None] * (1 + len(drafts))
            for at, own in enumerate(each):
                logits = own and self.rows[row - len(each) + at]
                sample = own and self.runner.sample(logits, own, start + length + at)
                self.samples.append(sample or (NOT_SAMPLED, None))

    def keep(self):
        self.is_kept = self.runner.last is self

    def wait(self):
        return self.samples

    def read(self, output, first_row, rows):
        assert self.is_kept or self.runner.last is self
        return np.stack(self.rows[first_row : first_row + rows])


class ToyEngine:
    """An engine's core over the toy model, stepped by the test. A `speculator` makes it a GPU's."""

    def __init__(
        self, kind, *, slots=4, pages=400, cache_bytes=1 << 20, step_tokens=64, speculator=None
    ):
        float32 = np.dtype(np.float32)
        slot_states = () if kind == "attention" else (StateSpec("0.ssm", float32, (1,)),)
        paged = () if kind == "recurrent" else (StateSpec("1.key", float32, (1, PAGE_SIZE, 1)),)
        layout = PackedLayout(VOCABULARY, slot_states, paged, PAGE_SIZE)
        sizes = (sum(map(row_bytes, states)) for states in (slot_states, paged))
        capacity = Capacity(Footprint(*sizes, PAGE_SIZE), slots, pages if paged else 0)
        self.runner = (GpuLikeRunner if speculator else ToyRunner)(kind, layout, capacity)
        self.core = EngineCore(self.runner, layout, capacity, cache_bytes, step_tokens, speculator)

    def submit(self, prompt, max_tokens, tokenizer=None, scope=b"", **options):
        sampling = Sampling(max_tokens=max_tokens, **{"temperature": 0, **options})
        request = Request(sampling.n)
        group = SequenceGroup(
            producer=Producer(request, lambda: self.core.cancel(group)),
            prompt=array("i", prompt),
            sampling=sampling,
            max_tokens=max_tokens,
            metadata=METADATA,
            tokenizer=tokenizer,
            scope=scope,
        )
        group.unfinished = [Sequence(group, index) for index in range(sampling.n)]
        group.unfinished[0].scored = None if sampling.prompt_logprobs is None else 0
        self.core.add(group)
        return request

    def drain(self):
        for _ in range(20_000):
            if self.core.is_idle:
                return
            self.core.step()
        raise AssertionError("the engine makes no progress")

    def generate(self, prompt, max_tokens, **options):
        request = self.submit(prompt, max_tokens, **options)
        self.drain()
        return request.result()

    @property
    def statistics(self):
        return self.core.statistics(0)
