"""The modules of examples/browser on their own, in headless Chromium."""

import dataclasses
import json
from array import array

import numpy as np
import pytest
import torch
from playwright.sync_api import Error
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from ssmrt.export.io.saving import save
from ssmrt.runtime import Chat
from ssmrt.runtime.engine.sampling.rules import rule_biases
from ssmrt.runtime.format.metadata import GenerationDefaults, GenerationRules, LanguageMetadata
from ssmrt.runtime.text.chat import ChatTemplate
from ssmrt.runtime.text.detokenizer import decode_after
from tests.custom_ops import problems
from tests.custom_ops.calls import assert_close
from tests.custom_ops.one_node import fixed_axes, portable_model
from tests.runtime.chat import templates
from tests.runtime.text.test_tokenizer import byte_level, sentencepiece

TEXTS = [
    "the cat  said: naïve 赋 😀\n\tok",
    " It's 2024, x² + ½ = ٣٤٥ -- “quoted”... $5<6 \n\n\n  end ",
    "a \x85b \ufeffc \xa0d\r\ne\u0301 café<s> one</s>two",
]


def trained(*steps):
    """Its merges reach across every boundary that `steps` draw, so a wrong split shows."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    kinds = set(map(type, steps))
    if pre_tokenizers.ByteLevel in kinds:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
    elif pre_tokenizers.Metaspace in kinds:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        tokenizer.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([t[i : i + 2] for t in TEXTS for i in range(len(t))], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZERS = {
    "byte_level": byte_level,
    "sentencepiece": sentencepiece,
    "gpt2": lambda: trained(BYTE_LEVEL),
    "smollm": lambda: trained(pre_tokenizers.Digits(individual_digits=True), BYTE_LEVEL),
    "falcon": lambda: trained(
        pre_tokenizers.Punctuation("contiguous"),
        BYTE_LEVEL,
        pre_tokenizers.Digits(),
        pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
    ),
    "metaspace": lambda: trained(pre_tokenizers.Metaspace()),
    "words": lambda: trained(pre_tokenizers.Whitespace()),
    "punctuation": lambda: trained(pre_tokenizers.Punctuation()),
    "merged_left": lambda: trained(pre_tokenizers.Split(" ", "merged_with_previous")),
    "merged_right": lambda: trained(pre_tokenizers.Split(".", "merged_with_next")),
}

TOKENIZE = """async (source, options, texts) => {
  const { fileTokenizer } = await import("./tokenizer.js");
  const { encode, decode } = fileTokenizer(JSON.parse(source), options);
  return texts.map((text) => {
    const [start, rest] = [true, false].map((isStart) => encode(text, { isStart }));
    return [start, rest, decode(start, { isStart: true }), decode(rest, { isStart: false })];
  });
}"""


def shown(text):
    """With byte fallback, the library's decoder drops a byte order mark, which nobody sees."""
    return text.replace("\ufeff", "")


def assert_tokenizes_alike(site, tokenizer, texts):
    results = site.evaluate(TOKENIZE, tokenizer.to_str(), {}, texts)
    special = tokenizer.get_added_tokens_decoder()
    for text, (start, rest, whole, continued) in zip(texts, results, strict=True):
        assert start == tokenizer.encode(text).ids, text
        assert rest == tokenizer.encode(text, add_special_tokens=False).ids
        assert shown(whole) == shown(tokenizer.decode(start))
        plain = [token for token in rest if token not in special]
        expected = decode_after(tokenizer, [tokenizer.token_to_id("a")], plain)
        assert shown(continued) == shown(expected)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_text_gets_the_ids_that_python_gives(site, name):
    assert_tokenizes_alike(site, TOKENIZERS[name](), TEXTS)


@pytest.mark.slow
def test_random_text_gets_the_ids_of_smollm2(site):
    pieces = [*set("".join(TEXTS)), *" ".join(TEXTS).split(), "  ", "<|im_start|>", "'ll", "12"]
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(sorted(pieces), 12)) for _ in range(1000)]
    tokenizer = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert_tokenizes_alike(site, tokenizer, texts)


def test_a_setting_that_the_library_would_ignore_is_refused(site):
    with pytest.raises(Error, match="has split_special_tokens"):
        site.evaluate(TOKENIZE, byte_level().to_str(), {"split_special_tokens": True}, [])
    contiguous = trained(pre_tokenizers.Split(" ", "contiguous"))
    with pytest.raises(Error, match="a Split step with the behavior Contiguous"):
        site.evaluate(TOKENIZE, contiguous.to_str(), {}, [])


def test_a_chat_is_rendered_as_in_python(site):
    source = "{{ bos_token }}\n  {% generation %}\n{{ tools | tojson }}{% endgeneration %}"
    source += "{% set asked = namespace(at=0) %}" + templates.own("qwen3.5", "opened")
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f" {{{{ {role} }}}}\n"} for role in roles]
    metadata = {"chat_template": source, "special_tokens": templates.SPECIAL_TOKENS}
    render = "async (...given) => (await import('./tokenizer.js')).renderChat(...given)"
    expected = ChatTemplate(source, templates.SPECIAL_TOKENS).render(Chat(messages))
    assert site.evaluate(render, metadata, messages) == expected


@pytest.mark.parametrize(
    ("limits", "shares"),
    [
        ({}, [1, 2, 5, 0]),
        ({"top_k": 2}, [0, 2, 5, 0]),
        ({"top_p": 0.8}, [0, 2, 5, 0]),
        ({"top_k": 2, "top_p": 0.7}, [0, 0, 5, 0]),
        ({"min_p": 0.3}, [0, 2, 5, 0]),
    ],
)
def test_draws_follow_the_softmax(site, limits, shares):
    count = """async (limits) => {
      const { draw } = await import("./sampling.js");
      let seed = 1;
      Math.random = () => (seed = seed * 48271 % 2147483647) / 2147483647;
      const logits = Float32Array.of(1, 2, 5, 0).map((weight) => 0.5 * Math.log(weight));
      const counts = [0, 0, 0, 0];
      for (let n = 0; n < 8000; n++) counts[draw(logits, 0.5, limits)]++;
      return counts;
    }"""
    expected = [8000 * share / sum(shares) for share in shares]
    assert site.evaluate(count, limits) == pytest.approx(expected, rel=0.08)


def test_the_generation_rules_change_the_logits_as_in_python(site):
    rules = GenerationRules(
        banned_sequences=((1, 2, 5), (6,)),
        banned_first=(4,),
        sequence_bias=(((2, 3), 1.5), ((0,), -3.0)),
        no_repeat_ngram_size=3,
        min_new_tokens=2,
    )
    model = LanguageMetadata(
        family="toy",
        dtype="fp32",
        token_count=8,
        fingerprint="",
        end_tokens=(7,),
        defaults=GenerationDefaults(repetition_penalty=2),
        rules=rules,
    )
    adjust = """async (tokens, model) => {
      const logits = new Float32Array(8).fill(1);
      (await import("./sampling.js")).adjust(logits, tokens, 2, JSON.parse(model));
      return [...logits];
    }"""
    text = [1, 2, 0, 1, 2, 3, 1, 2]
    for tokens in (text[:length] for length in range(2, 9)):
        biases = rule_biases(model, array("i", tokens), 2)
        logits = [1 + biases.get(token, 0) for token in range(8)]
        expected = [x if t not in tokens else min(x / 2, x * 2) for t, x in enumerate(logits)]
        assert site.evaluate(adjust, tokens, json.dumps(dataclasses.asdict(model))) == expected


RUN = """async (folder, device, runs) => {
  const { createSession, readModel } = await import("./session.js");
  const file = await readModel(new URL(folder, location).href, "model.onnx");
  const { ort, session, isQuantised } = await createSession(file, device);
  const results = [];
  for (const feeds of runs) {
    for (const [name, [values, dims]] of Object.entries(feeds)) {
      feeds[name] = new ort.Tensor("float32", values, dims);
    }
    results.push([...await (await session.run(feeds)).new_y.getData(true)]);
  }
  await session.release();
  return [isQuantised, results];
}"""

QUANTISED = {
    "linear": (lambda tokens, bits: problems.quantized_linear((tokens,), bits=bits), 2e-5),
    "experts": (lambda tokens, bits: problems.quantized_moe((tokens,), bits=bits), 3e-2),
}


@pytest.mark.parametrize("device", ["wasm", pytest.param("webgpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("op", QUANTISED)
def test_repacked_weights_give_the_references_result(site, op, bits, device, tmp_path):
    make, tolerance = QUANTISED[op]
    first = make(9, bits)
    weights = {name: x for name, x in first.inputs.items() if fixed_axes(first, name) is None}
    calls = [make(tokens, bits).replace(**weights) for tokens in (9, 1, 40)]
    save(portable_model(first), tmp_path / "model.onnx", external_data=True)
    runs = [
        {n: [x.ravel().tolist(), list(x.shape)] for n, x in call.inputs.items() if n not in weights}
        for call in calls
    ]
    is_repacked, results = site.evaluate(RUN, f"{site.publish(tmp_path)}/", device, runs)
    assert is_repacked
    for call, y in zip(calls, results, strict=True):
        assert_close(torch.tensor(y).view(call.expected["y"].shape), call.expected["y"], tolerance)
