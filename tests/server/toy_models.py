"""Small ONNX files whose right answers can be worked out by hand."""

import dataclasses
import shutil

import numpy as np
import onnx
import onnx.parser
import tokenizers

from ssmrt.runtime.format.metadata import LanguageMetadata, read_metadata, write_metadata
from ssmrt.runtime.format.module_metadata import ModuleMetadata, write_module_metadata

HEADER = '<ir_version: 10, opset_import: ["" : 21]>'
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

GRAPHS = {
    "affine": """(float[batch, 3] x) => (float[batch, 3] y, float[batch, 1] total) {
        two = Constant<value_float = 2.0>()
        one = Constant<value_float = 1.0>()
        axis = Constant<value_ints = [1]>()
        doubled = Mul(x, two)
        y = Add(doubled, one)
        total = ReduceSum(x, axis)
    }""",
    # Its first axis looks like a batch and is time.
    "timeline": """(float[steps, 3] x) => (float[steps, 3] y) {
        axis = Constant<value_int = 0>()
        y = CumSum(x, axis)
    }""",
    "running": """(float[batch, length] x, float[batch, 1] "past.0.sum")
        => (float[batch, length] y, float[batch, 1] "present.0.sum") {
        axis = Constant<value_int = 1>()
        axes = Constant<value_ints = [1]>()
        partial = CumSum(x, axis)
        y = Add(partial, "past.0.sum")
        whole = ReduceSum(x, axes)
        "present.0.sum" = Add(whole, "past.0.sum")
    }""",
    # Its memory grows with the square of its input's length.
    "pairs": """(float[batch, length] x) => (float[batch, length] y) {
        middle = Constant<value_ints = [1]>()
        last = Constant<value_ints = [2]>()
        row = Unsqueeze(x, middle)
        column = Unsqueeze(x, last)
        products = Mul(row, column)
        y = ReduceSum<keepdims = 0>(products, last)
    }""",
    "lookup": """(int64[batch] ids) => (float[batch] y) {
        table = Constant<value_floats = [0.0, 10.0, 20.0, 30.0]>()
        y = Gather(table, ids)
    }""",
    "kinds": """(string[n] words, bool[n] flags, float16[n] halves, uint64[n] counts, double scalar)
        => (string[n] words2, bool[n] flags2, float16[n] halves2, uint64[n] counts2, double scalar2)
    {
        words2 = Identity(words)
        flags2 = Not(flags)
        halves2 = Identity(halves)
        counts2 = Identity(counts)
        scalar2 = Neg(scalar)
    }""",
}

# A language model whose next token depends only on the last. Its state is 0, or NaN for good once
# it has read a poisoned token, and is added to the logits.
_SCRIPTED = """(int64[T] input_ids, int32[edges] offsets, int32[B] slots, int32[B] past_lengths,
    int32[R] logit_rows, float[S, 1] "past.0.ssm")
    => (float[R, WIDTH] logits, float[S, 1] "present.0.ssm") {
    first = Constant<value_ints = [0]>()
    second = Constant<value_ints = [1]>()
    last = Constant<value_ints = [-1]>()
    end = Constant<value_ints = [1000000]>()
    zero = Constant<value_float = 0.0>()
    starts = Slice(offsets, first, last)
    stops = Slice(offsets, second, end)
    marks = Gather(poison, input_ids)
    pads = Constant<value_ints = [1, 0]>()
    padded = Pad(marks, pads)
    axis = Constant<value_int = 0>()
    seen = CumSum(padded, axis)
    before = Gather(seen, starts)
    after = Gather(seen, stops)
    poisoned = Greater(after, before)
    resumed = Cast<to = 9>(past_lengths)
    pool = Squeeze("past.0.ssm", second)
    held = Gather(pool, slots)
    old = Where(resumed, held, zero)
    new = Where(poisoned, not_a_number, old)
    scattered = ScatterElements(pool, slots, new)
    "present.0.ssm" = Unsqueeze(scattered, second)
    rows = Unsqueeze(logit_rows, second)
    passed = GreaterOrEqual(rows, stops)
    passed_count = Cast<to = 7>(passed)
    owner = ReduceSum(passed_count, second)
    state = Gather(new, owner)
    wanted = Gather(input_ids, logit_rows)
    scores = Gather(table, wanted)
    logits = Add(scores, state)
}"""

PIECES = {"ok": 256, " E": 257, "ND": 258, "!x": 259, "E8 B5": 260, "<end>": 261}
SCRIPTS = {
    "s": [256, 257, 258, 259, 261],
    "c": [260, 0x8B, 261],
    "e": [0xF0, 0x9F, 0x98, 0x80, 261],
    "h": [*b"<b>", 261],
    "n": [0xC2, 0x85, 261],
    "p": [*b"q#"],
}
"""What follows each prompt. After any other token comes "a", for ever; "#" is poisoned."""


def write_graph(name, folder, conditions=()):
    path = folder / f"{name}.onnx"
    model = onnx.parser.parse_model(f"{HEADER} {name} {GRAPHS[name]}")
    if name in ("affine", "running", "lookup"):  # the rest are like another tool's files
        metadata = ModuleMetadata(independent_rows=True, conditions=conditions)
        onnx.helper.set_model_props(model, write_module_metadata(metadata))
    onnx.save(model, path)
    return path


def write_scripted(folder, poison=b"#", filler="a", **metadata):
    width = 256 + len(PIECES)
    follows = np.full(width, ord(filler))
    for prompt, reply in SCRIPTS.items():
        follows[[ord(prompt), *reply[:-1]]] = reply
    weights = {
        "table": 30 * np.eye(width, dtype=np.float32)[follows],
        "poison": np.isin(np.arange(width), list(poison)).astype(np.float32),
        "not_a_number": np.array(np.nan, np.float32),
    }
    model = onnx.parser.parse_model(f"{HEADER} scripted {_SCRIPTED.replace('WIDTH', str(width))}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    language = LanguageMetadata(
        family="scripted",
        dtype="fp32",
        token_count=width,
        fingerprint="scripted",
        tokenizer="file",
        end_tokens=(PIECES["<end>"],),
        special_tokens={"eos_token": "<end>"},
        chat_template="{{ messages[-1].content }}",
    )
    onnx.helper.set_model_props(model, write_metadata(dataclasses.replace(language, **metadata)))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    _tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def with_chat_template(export, folder):
    """A copy of an exported language model that has `TEMPLATE`."""
    shutil.copytree(export, folder)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    language = read_metadata({entry.key: entry.value for entry in model.metadata_props})
    language = dataclasses.replace(language, chat_template=TEMPLATE)
    onnx.helper.set_model_props(model, write_metadata(language))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder


def _tokenizer():
    visible = [b for b in range(256) if 32 < b < 127 or (b > 160 and b != 173)]
    hidden = [b for b in range(256) if b not in visible]
    letter = {b: chr(b) for b in visible} | {b: chr(256 + i) for i, b in enumerate(hidden)}
    pieces = [bytes([b]) for b in range(256)] + [b"ok", b" E", b"ND", b"!x", b"\xe8\xb5"]
    vocabulary = {"".join(letter[b] for b in piece): i for i, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer
