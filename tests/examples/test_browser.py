"""examples/browser, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from ssmrt.export import export_checkpoint
from ssmrt.runtime import Generator, Sampling
from tests.chromium import EXAMPLE, chromium, serving_example
from tests.runtime.variants import save_graph, with_metadata

# More than one piece of the page's, and several pages of keys.
LONG_PROMPT = "".join(f"def café_{n}(self):\n    return self.values[{n}]\n\n" for n in range(7))


class Site:
    """The example on a server, and one visitor."""

    def __init__(self, root, url, browser):
        self.root, self.url, self.page = root, url, browser.new_page()
        self.urls, self.faults = [], []
        browser.on("request", lambda request: self.urls.append(request.url))
        self.page.on("pageerror", lambda error: self.faults.append(error))

    def visit(self, folder, device="WebAssembly"):
        name = f"{folder.parent.name}-{folder.name}"
        if not (self.root / name).exists():
            (self.root / name).symlink_to(folder)
        self.page.goto(f"{self.url}?model={name}")
        if device != "WebAssembly":
            expect(self.page.locator("#webgpu")).to_be_enabled()
            self.page.get_by_label("Device").select_option(label=device)
        self.page.locator("#go:enabled, #problem:visible").first.wait_for()

    def start(self, prompt, max_tokens, temperature=0):
        assert self.page.locator("#go").is_enabled(), self.text("problem")
        self.page.get_by_label("Prompt").fill(prompt)
        self.page.get_by_label("Max tokens").fill(str(max_tokens))
        self.page.get_by_label("Temperature").fill(str(temperature))
        self.page.get_by_role("button", name="Generate").click()

    def complete(self, *request):
        self.start(*request)
        self.page.get_by_role("button", name="Generate").wait_for(timeout=900_000)
        assert not self.text("problem")
        return self.text("text")

    def text(self, element):
        return self.page.locator(f"#{element}").text_content()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    with serving_example(root) as url, chromium(webgpu=True) as browser:
        site = Site(root, url, browser)
        yield site
    assert not site.faults
    assert all(asked.startswith(url) for asked in site.urls)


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


def test_draws_follow_the_softmax(site):
    site.page.goto(f"{site.url}package.json")
    counts = site.page.evaluate("""async () => {
      const { draw } = await import("./completion.js");
      let seed = 1;
      Math.random = () => (seed = seed * 48271 % 2147483647) / 2147483647;
      const logits = Float32Array.of(1, 2, 5, 0).map((weight) => 0.5 * Math.log(weight));
      const counts = [0, 0, 0, 0];
      for (let n = 0; n < 8000; n++) counts[draw(logits, 0.5)]++;
      return counts;
    }""")
    assert counts == pytest.approx([1000, 2000, 5000, 0], rel=0.08)


def test_a_model_that_cannot_run_is_refused_with_the_cause(site, exported, tmp_path):
    def alone(name, **metadata):
        (tmp_path / name).mkdir()
        graph = "g (float x) => (float y) { y = Relu (x) }"
        return save_graph(tmp_path / name / "model.onnx", graph, metadata).parent

    model, cut = exported("mamba2"), alone("cut")
    (cut / "model.onnx").write_bytes((model / "model.onnx").read_bytes()[:1000])
    newer = {"ssmrt.format_version": "2", "ssmrt.language_model": "{}"}
    for folder, cause in (
        (tmp_path / "<b>absent", "status 404"),
        (cut, "truncated"),
        (alone("relu"), "not a language model"),
        (alone("newer", **newer), "format version 2"),
        (with_metadata(model, tmp_path / "words", tokenizer=None), "tokens are not bytes"),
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
