"""examples/browser, in headless Chromium."""

import onnx
import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file

from ssmrt.export import export_checkpoint
from ssmrt.runtime import Chat, Generator, Sampling
from ssmrt.runtime.format.metadata import GenerationRules
from tests.chromium import EXAMPLE
from tests.models import tiny_transformers
from tests.runtime.text.test_tokenizer import byte_level
from tests.runtime.variants import save_graph, with_metadata

# More than one chunk of the page's, and several pages of keys.
LONG_PROMPT = "".join(f"def café_{n}(self):\n    return self.values[{n}]\n\n" for n in range(7))
TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role }}\n{{ m.content + eos_token }}{% endfor %}"
    "{{ bos_token + 'assistant\n' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def demo(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "demo"
    export_checkpoint(EXAMPLE.parent / "checkpoint", folder)
    return folder


def greedy(folder, prompt, count, device="cpu"):
    with Generator(folder, device, threads=1) as generator:
        return generator.generate(prompt, Sampling(max_tokens=count, temperature=0)).text


def test_the_demo_writes_what_python_does(site, demo, tmp_path):
    site.visit(demo)
    for prompt in (LONG_PROMPT, "<img src=x><b>import "):
        assert site.complete(prompt, 24) == greedy(demo, prompt, 24)
        assert site.text("echo") == prompt
    assert not site.page.locator("#reply span *").count()
    assert (site.text("count"), site.text("ending")) == ("24", "max tokens")
    site.page.screenshot(path=tmp_path / "browser.png")


@pytest.mark.slow
def test_a_visitor_stops_and_the_metadata_does(site, exported, tmp_path):
    model = exported("mamba2")
    site.visit(model)
    site.start("def ", 8192)
    expect(site.page.locator("#text")).not_to_be_empty()
    site.page.get_by_role("button", name="Stop").click()
    expect(site.page.locator("#ending")).to_have_text("you")

    limited = with_metadata(model, tmp_path / "limited", end_tokens=(ord("("),), context_limit=20)
    site.visit(limited)
    for prompt, ending in (("    def __in", "end token"), ("import os, sys, r", "context limit")):
        assert site.complete(prompt, 40) == greedy(limited, prompt, 40)
        assert site.text("ending") == ending
    site.start("x" * 20, 1)
    expect(site.page.get_by_role("alert")).to_contain_text("context holds 20; shorten it")

    ruled = with_metadata(model, tmp_path / "ruled", rules=GenerationRules(stop_strings=("t_",)))
    site.visit(ruled)
    assert site.complete("    def __in", 40) == greedy(ruled, "    def __in", 40)
    assert site.text("ending") == "stop string"


def save_chat_model(folder, family, **changes):
    """A tiny random model with a byte-level BPE tokenizer and a chat template."""
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    model = tiny_transformers.build(family, vocab_size=len(tokenizer), **changes)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def chat_model(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    source = save_chat_model(folder / "in", "qwen2", num_hidden_layers=1)
    return export_checkpoint(source, folder / "int8", quantize="int8").path


def assert_chats_as_python_does(site, folder, questions, count, messages=()):
    messages = list(messages)
    with Generator(folder, "cpu", threads=1) as generator:
        for question in questions:
            messages.append({"role": "user", "content": question})
            reply = generator.generate(Chat(messages), Sampling(max_tokens=count, temperature=0))
            assert site.complete(question, count) == reply.text != ""
            assert site.text("count") == str(reply.usage.completion_tokens)
            messages.append({"role": "assistant", "content": reply.text})
    shown = site.page.locator("#reply span").all_text_contents()
    assert shown == [message["content"] for message in messages if message["role"] != "system"]


def test_a_chat_has_the_replies_that_python_gives(site, chat_model):
    site.visit(chat_model)
    site.page.get_by_label("System instructions").fill("be a cat")
    questions = ["<img src=x><b>the naïve 赋 😀", "the cat sat on the mat " * 9, "{{ ok }}"]
    system = [{"role": "system", "content": "be a cat"}]
    assert_chats_as_python_does(site, chat_model, questions, 6, system)
    assert not site.page.locator("#reply span *").count()

    site.page.get_by_role("button", name="New chat").click()
    assert_chats_as_python_does(site, chat_model, ["the mat"], 1, system)
    assert site.text("reused") == "0"
    site.complete("the cat", 1)
    assert int(site.text("reused")) > 10

    site.page.get_by_label("Mode").select_option("Completion")
    assert site.complete("the cat", 8) == greedy(chat_model, "the cat", 8)


def test_a_message_that_cannot_be_answered_goes_back_to_its_box(site, chat_model, tmp_path):
    template = TEMPLATE + "{{ raise_exception('<b>no dogs') if 'dog' in messages[-1].content }}"
    strict = with_metadata(chat_model, tmp_path / "out", chat_template=template, context_limit=60)
    site.visit(strict)
    for message, cause in (("a dog", "<b>no dogs"), ("x" * 60, "context holds 60")):
        site.start(message, 4)
        expect(site.page.get_by_role("alert")).to_contain_text(cause)
        assert site.page.get_by_label("Message").input_value() == message
    assert_chats_as_python_does(site, strict, ["the cat"], 4)


@pytest.mark.slow
def test_smollm2_in_int8_chats_as_python_does(site, tmp_path):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = export_checkpoint(source, tmp_path / "smollm2", quantize="int8").path
    site.visit(folder)
    messages = []
    with Generator(folder, "cpu", threads=1) as generator:
        for country, fact in (("France", "Paris"), ("Japan", "Tokyo")):
            question = f"What is the capital of {country}?"
            messages.append({"role": "user", "content": question})
            reply = site.complete(question, 32)
            assert fact in reply
            # Rounding can turn a near tie, after which two greedy texts differ. So each token is
            # held to Python's logits for the same text.
            tokens = generator.tokenizer.encode(reply, add_special_tokens=False)
            logits = generator.logits([*generator.encode(Chat(messages)), *tokens])
            logits = logits[-len(tokens) - 1 : -1]
            shortfalls = logits.max(1) - logits[range(len(tokens)), tokens]
            assert shortfalls.max() < 0.5
            assert (shortfalls == 0).mean() > 0.8
            messages.append({"role": "assistant", "content": reply})
    assert int(site.text("reused")) > 30
    site.page.screenshot(path=tmp_path / "browser.png")


def test_a_model_that_cannot_run_is_refused_with_the_cause(site, exported, tmp_path):
    def alone(name, **metadata):
        (tmp_path / name).mkdir()
        graph = "g (float x) => (float y) { y = Relu (x) }"
        return save_graph(tmp_path / name / "model.onnx", graph, metadata).parent

    model, cut = exported("mamba2"), alone("cut")
    (cut / "model.onnx").write_bytes((model / "model.onnx").read_bytes()[:1000])
    short, mixed, huge = (with_metadata(model, tmp_path / n) for n in ("short", "mixed", "huge"))
    weights = (model / "model.onnx.data").read_bytes()
    (short / "model.onnx.data").write_bytes(weights[:-9])
    (mixed / "model.onnx.data").write_bytes(weights[::-1])
    graph = onnx.load(huge / "model.onnx", load_external_data=False)
    next(t for t in graph.graph.initializer if t.external_data).external_data[
        -1
    ].value = "5000000000"
    (huge / "model.onnx").write_bytes(graph.SerializeToString())
    newer = {"ssmrt.format_version": "2", "ssmrt.language_model": "{}"}
    for folder, cause in (
        (tmp_path / "<b>absent", "status 404"),
        (cut, "truncated"),
        (short, "model.onnx.data is truncated"),
        (mixed, "belongs to another export"),
        (huge, "needs 5.0 GB and WebAssembly has room for 4"),
        (alone("relu"), "not a language model"),
        (alone("newer", **newer), "format version 2"),
        (with_metadata(model, tmp_path / "words", tokenizer=None), "no tokenizer"),
        (with_metadata(model, tmp_path / "bf16", dtype="bf16"), "no bf16"),
    ):
        site.visit(folder)
        assert cause in site.text("problem")
        assert site.page.locator("#go").is_disabled()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["WebAssembly", "WebGPU"])
@pytest.mark.parametrize("name", ["demo", "mamba1", "mamba3_mimo", "hybrid", "fp16", "int8"])
def test_each_kind_of_model_writes_what_python_does(site, exported, request, name, device):
    if name == "demo":
        folder = request.getfixturevalue("demo")
    elif name == "int8":
        folder = request.getfixturevalue("tmp_path") / name
        export_checkpoint(request.getfixturevalue("checkpoint")("mamba2"), folder, quantize=name)
    else:
        folder = exported("hybrid", "fp16") if name == "fp16" else exported(name)
    site.visit(folder, device)
    has_fp16 = "navigator.gpu.requestAdapter().then((gpu) => gpu.features.has('shader-f16'))"
    if (name, device) == ("fp16", "WebGPU") and not site.page.evaluate(has_fp16):
        expect(site.page.get_by_role("alert")).to_contain_text("no fp16")
        return
    assert site.complete(LONG_PROMPT, 12) == greedy(folder, LONG_PROMPT, 12, "portable")
    assert site.text("model").endswith(device)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16], ids=str)
def test_the_default_export_of_a_16_bit_checkpoint_runs_on_both_devices(site, stored, tmp_path):
    source = save_chat_model(tmp_path / "in", "bamba")
    weights = load_file(source / "model.safetensors")
    save_file({key: w.to(stored) for key, w in weights.items()}, source / "model.safetensors")
    folder = export_checkpoint(source, tmp_path / "out").path
    for device in ("WebAssembly", "WebGPU"):
        site.visit(folder, device)
        assert_chats_as_python_does(site, folder, ["the cat sat"], 4)
        assert site.text("model").endswith(device)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny_transformers.FAMILIES)
def test_every_family_chats_as_python_does(site, family, tmp_path):
    if "vision_config" in tiny_transformers.VARIANTS[family][1]:
        family += "-text"
    folder = export_checkpoint(save_chat_model(tmp_path / "in", family), tmp_path / "out").path
    site.visit(folder)
    assert_chats_as_python_does(site, folder, ["the cat sat on the mat " * 9, "naïve"], 6)
