"""A model that says what a test tells it to, on the real engine.

Its next token depends on every token in its state, so a slip in the cache or in a saved state
changes the reply. Where a constraint takes it off its script, it is random and soon ends.
"""

import contextlib
import json
import zlib
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import tokenizers

from ssmrt.runtime import Generator
from ssmrt.runtime.engine.runners.ort import FeedingRunner
from ssmrt.runtime.engine.runners.ort_pools import HostPool, PoolGroup
from ssmrt.runtime.format.metadata import LanguageMetadata, write_metadata
from tests.runtime.chat.templates import END, HEADER, own
from tests.server import toy_models

ADDED = ("<think>", "</think>", "<tool_call>", "</tool_call>")
SPECIAL = (
    "<|im_start|>",
    END,
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "[TOOL_CALLS]",
    "[ARGS]",
)
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}


def call(name="get_weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def thinking(thought, answer):
    return f"<think>\n{thought}\n</think>\n\n{answer}"


def byte_tokenizer(pieces=(), added=ADDED, special=SPECIAL):
    """Token `b` is the byte `b`. The pieces, and then the added tokens, follow."""
    visible = [b for b in range(256) if 32 < b < 127 or (b > 160 and b != 173)]
    hidden = [b for b in range(256) if b not in visible]
    letter = {b: chr(b) for b in visible} | {b: chr(256 + i) for i, b in enumerate(hidden)}
    spellings = [bytes([b]) for b in range(256)] + [piece.encode() for piece in pieces]
    vocabulary = {"".join(map(letter.get, each)): at for at, each in enumerate(spellings)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(list(added))
    tokenizer.add_special_tokens(list(special))
    return tokenizer


class Puppet:
    """`script` maps cues to replies. The cue that comes last in the prompt chooses the reply."""

    def __init__(self, folder, script, template=None, pieces=(), added=ADDED, **metadata):
        self.folder, self.script = folder, {k.encode(): v.encode() for k, v in script.items()}
        self.prompts = []
        """All that came before each reply that it began, as text."""
        tokenizer = byte_tokenizer(pieces, added)
        self._spellings = [bytes([b]) for b in range(256)]
        self._spellings += (text.encode() for text in (*pieces, *added, *SPECIAL))
        self._end = tokenizer.token_to_id(END)
        self._texts = [b""]
        self._write(tokenizer, chat_template=template or own(reasoning="optional"), **metadata)

    @contextlib.contextmanager
    def in_place_of_the_model(self):
        def runner(_, layout, capacity):
            return _Runner(self, layout, capacity)

        with mock.patch("ssmrt.runtime.engine.local.make_runner", runner):
            yield

    def open(self, **options):
        with self.in_place_of_the_model():
            return Generator(self.folder, "cpu:nodes", 1, **options)

    def read(self, state, tokens):
        self._texts.append(self._texts[state] + b"".join(self._spellings[t] for t in tokens))
        return len(self._texts) - 1

    def logits(self, state):
        text = self._texts[state]
        prompt, header, written = text.rpartition(HEADER.encode())
        if written in (b"", b"<think>\n", b"<think></think>"):
            self.prompts.append(text.decode(errors="replace"))
        logits = np.random.default_rng(zlib.crc32(text)).random(len(self._spellings), np.float32)
        logits[[self._end, *b'"}]']] += 4
        logits[128:256] -= 20
        cue = max(self.script, key=prompt.rfind, default=None)
        if header and cue is not None and cue in prompt:
            reply = self.script[cue] + END.encode()
            if written.startswith(b"<think></think>"):
                reply = b"<think></think>" + reply.rpartition(b"</think>\n\n")[2]
            for token, spelling in enumerate(self._spellings if reply.startswith(written) else ()):
                if reply.startswith(spelling, len(written)):
                    logits[token] = 100 * len(spelling)
        return logits

    def _write(self, tokenizer, **metadata):
        width = len(self._spellings)
        graph = toy_models._SCRIPTED.replace("WIDTH", str(width))
        model = onnx.parser.parse_model(f"{toy_models.HEADER} puppet {graph}")
        weights = {"table": np.eye(width), "poison": np.zeros(width), "not_a_number": np.zeros(())}
        for name, array in weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f"), name))
        language = LanguageMetadata(
            family="puppet",
            dtype="fp32",
            token_count=width,
            fingerprint="puppet",
            tokenizer="file",
            end_tokens=(self._end,),
            **metadata,
        )
        onnx.helper.set_model_props(model, write_metadata(language))
        self.folder.mkdir(exist_ok=True)
        onnx.save(model, self.folder / "model.onnx")
        tokenizer.save(str(self.folder / "tokenizer.json"))


class _Runner(FeedingRunner):
    """A slot holds the number of the text that has been read."""

    def __init__(self, puppet, layout, capacity):
        super().__init__(layout, layout.vocabulary)
        self._puppet = puppet
        self.slots = PoolGroup([HostPool(spec, capacity.slots) for spec in layout.slot_states])
        self.pages = PoolGroup([])

    def run(self, feeds):
        pool, rows = self.slots.pools[0].array, {}
        for at, (slot, past) in enumerate(zip(feeds["slots"], feeds["past_lengths"], strict=True)):
            start, end = feeds["offsets"][at : at + 2]
            state = int(pool[slot, 0]) if past else 0
            pool[slot] = state = self._puppet.read(state, feeds["input_ids"][start:end])
            if end - 1 in feeds["logit_rows"]:
                rows[end - 1] = self._puppet.logits(state)
        blank = np.zeros(len(self._puppet._spellings), np.float32)
        return np.stack([rows.get(row, blank) for row in feeds["logit_rows"]])
