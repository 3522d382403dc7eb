"""The playground page, in headless Chromium. Screenshots are left in each test's folder."""

import io
import json
import re
import wave

import numpy as np
import onnx
import onnx.parser
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from playwright.sync_api import expect

from ssmrt.export import attach_task
from ssmrt.runtime import AudioInput, ImageInput
from tests.chromium import chromium
from tests.server.agents.scene import serving_puppet
from tests.server.harness import eventually, serving
from tests.server.toy_models import HEADER

ANSWER = """## Sorting in *Python*

Use `sorted`, which is **stable** and ***fast***; see [the docs](https://docs.python.org/3/).
A snake_case_name, 2 * 3 * 4, \\*stars\\* and ~~this~~ are _left_ as __they__ are.

1. Copy the list:
   - with `list(x)`
   - or a **slice of *all* of it**
2. Sort it:

   ```python
   def order(x):
       return sorted(x)  # **not bold**
   ```

> Ties keep their order.
> - Even when reversed.

| Call | In place | Time |
|:--|:-:|--:|
| `sorted(a \\| b)` | no | 1.2 |
| `x.sort()` | **yes** | 0.9 |

---
3. three
4. four
"""
HOSTILE = """<img src=x onerror="window.hit = 1"><script>window.hit = 1</script>
[a](javascript:window.hit=1) [b](JaVaScRiPt:alert(1)) [c](data:text/html,x) [d](//host/x)
![pixel](https://tracker.example/p.png) [e](https://ok.example/"onmouseover="window.hit=1)
"""
MEDIA = {
    "negative": """(float[batch, 3, height, width] x)
        => (float[batch, 3, height, width] image, float[batch, 3] colours) {
        one = Constant<value_float = 1.0>()
        axes = Constant<value_ints = [2, 3]>()
        image = Sub(one, x)
        colours = ReduceMean<keepdims = 0>(x, axes)
    }""",
    "inverted": """(float[batch, samples] x) => (float[batch, samples] sound, float[1, 1] peak) {
        sound = Neg(x)
        peak = ReduceMax(x)
    }""",
    "colours": """(float[batch, 3, 8, 8] x) => (float[batch, 3] y) {
        axes = Constant<value_ints = [2, 3]>()
        y = ReduceMean<keepdims = 0>(x, axes)
    }""",
    # Its scores for a blank and two letters are 0, x and -x.
    "signs": """(float[batch, samples] x) => (float[batch, samples, 3] y) {
        last = Constant<value_ints = [2]>()
        weights = Constant<value_floats = [0.0, 1.0, -1.0]>()
        column = Unsqueeze(x, last)
        y = Mul(column, weights)
    }""",
}
MEDIA["vectors"] = MEDIA["colours"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as context:
        yield context


@pytest.fixture(scope="module")
def server(toys, trained, tmp_path_factory):
    models = {"<i>toy": toys["scripted"], "affine": toys["affine"], "mamba2": trained}
    for name, text in MEDIA.items():
        models[name] = tmp_path_factory.mktemp("media") / f"{name}.onnx"
        onnx.save(onnx.parser.parse_model(f"{HEADER} {name} {text}"), models[name])
    attach_task(models["colours"], ImageInput(resize=(8, 8)), labels=["red", "green", "<b>blue"])
    attach_task(models["vectors"], ImageInput(resize=(8, 8)))
    attach_task(models["signs"], AudioInput(sample_rate=16000), labels=["", "u", "p"])
    with serving(models, api_key="sesame") as server:
        yield server


@pytest.fixture
def page(browser, server, tmp_path):
    """Unlocked. It must raise no error, and ask nothing of any other server."""
    page, urls, faults = browser.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Security Policy" in message.text and faults.append(message))
    assert page.goto(server.url).status == 401
    page.get_by_label("API key").fill("sesame")
    page.get_by_role("button", name="Unlock").click()
    expect(page.get_by_label("Message")).to_be_focused()
    yield page
    page.screenshot(path=tmp_path / "playground.png")
    page.close()
    assert not faults
    assert all(url.startswith((server.url, "data:")) for url in urls)


def send(page, text, wait=True):
    """Returns the request's JSON."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(re.compile("completions")) as sent:
        page.keyboard.press("Enter")
    if wait:
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    return sent.value.post_data_json


def answer_with(page, *deltas):
    events = [{"choices": [{"delta": delta, "token_ids": [0]}]} for delta in deltas]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))


def choose(page, model, name, content):
    page.get_by_label("Model", exact=True).select_option(model)
    page.locator("#file").set_input_files({"name": name, "mimeType": "", "buffer": content})


def test_a_conversation_has_its_system_prompt_history_and_settings(page, server):
    assert page.locator("#model option").first.text_content() == "<i>toy"
    assert "temperature" not in send(page, "<u>h")
    page.get_by_label("System prompt").fill("Be brief.")
    settings = {"Temperature": "0", "Top-p": "0.5", "Top-k": "3", "Seed": "7", "Stop at": "!"}
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    asked = send(page, "s")
    assert [m["content"] for m in asked["messages"]] == ["Be brief.", "<u>h", "<b>", "s"]
    assert [asked[k] for k in ("temperature", "top_p", "top_k", "seed", "stop")] == [
        0,
        0.5,
        3,
        7,
        "!",
    ]
    expect(page.locator(".user, .content")).to_have_text(["<u>h", "<b>", "s", "ok END"])

    page.get_by_label("Stop at").fill("")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".content")).to_have_text(["<b>", "ok END!x"])

    page.get_by_label("Max tokens").fill("2000000")
    send(page, "a")
    expect(page.get_by_role("alert")).to_contain_text("lower max_tokens")
    expect(page.get_by_label("Message")).to_have_value("a")

    page.get_by_label("Max tokens").fill("1000000")
    assert len(send(page, "a", wait=False)["messages"]) == 6
    expect(page.locator(".content").last).to_contain_text("aaaa")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("footer").last).to_contain_text("stopped")
    eventually(lambda: server.catalog.generators["<i>toy"].statistics().running == 0)

    page.get_by_role("button", name="New chat").click()
    assert len(send(page, "h")["messages"]) == 2


def test_a_text_is_continued_as_upstream_does(page, upstream):
    prompt, reply = (bytes(upstream[k].tolist()).decode() for k in ("prompt_ids", "greedy_ids"))
    page.get_by_label("Model", exact=True).select_option("mamba2")
    page.locator("#mode").select_option("text")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("48")
    send(page, prompt)
    assert page.locator(".content").text_content() == prompt + reply
    expect(page.locator("footer")).to_contain_text(re.compile("48 tokens.*token limit"))


def test_reasoning_is_folded_away_and_markdown_matches_markdown_it(page, tmp_path):
    def outline(html):
        """Without what differs only in style: links' attributes, tight lists' paragraphs."""
        html = re.sub(r' (target|rel|class)="[^"]*"|</?p>|;(?=")|(?<=text-align:) ', "", html)
        return re.sub(r"(?<=>)\n|\n(?=<[^/])", "", html)

    thoughts = ["They want ", "a **sorted** list."]
    answer_with(
        page, *({"reasoning_content": t} for t in thoughts), *({"content": c} for c in ANSWER)
    )
    page.locator("#thinking").select_option("on")
    assert send(page, "How do I sort?")["chat_template_kwargs"] == {"enable_thinking": True}
    expected = MarkdownIt("js-default", {"breaks": True}).render(ANSWER)
    assert outline(page.locator(".content").inner_html()) == outline(expected)

    expect(page.get_by_text("They want")).to_be_hidden()
    page.locator(".reasoning summary").click()
    expect(page.locator(".reasoning strong")).to_be_visible()
    page.screenshot(path=tmp_path / "wide.png")
    assert send(page, "Thanks")["messages"][1]["reasoning_content"] == "".join(thoughts)

    page.set_viewport_size({"width": 390, "height": 760})
    page.emulate_media(color_scheme="dark")
    page.get_by_text("Settings").click()
    assert page.evaluate("scroller.scrollWidth <= scroller.clientWidth")


def test_a_reply_can_neither_run_nor_load_anything(page):
    answer_with(page, {"content": HOSTILE})
    send(page, "Hi")
    tags = page.locator(".content *").evaluate_all("all => all.map((each) => each.localName)")
    links = page.locator(".content a").evaluate_all("all => all.map((each) => each.host)")
    assert (set(tags), links) == ({"p", "br", "a"}, ["tracker.example", "ok.example"])
    assert "<script>window.hit = 1</script>" in page.locator(".content").text_content()
    assert page.evaluate("window.hit") is None

    cuts = "(text) => Array.from(text, (_, end) => markdown(text.slice(0, end + 1)).length)"
    assert min(page.evaluate(cuts, ANSWER)) == 1
    for mark in ("> ", "- ", "*a ", "**a ", "_a ", "[", "`a``", "|-\n", "\n1. a\n"):
        assert page.evaluate("(text) => markdown(text).length", mark * 3000) >= 1


def test_an_image_goes_to_a_plain_vision_model_and_its_outputs_are_shown(page):
    pixels = np.zeros((60, 80, 3), np.uint8)
    pixels[:, :, 2], pixels[:30, :, 0] = 204, 255
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    choose(page, "negative", "notes.png", b"not an image")
    expect(page.get_by_role("alert")).to_contain_text("cannot read")
    choose(page, "negative", "flag.png", file.getvalue())
    expect(page.locator(".score")).to_have_text(["index 20.8000", "index 00.5000", "index 10.000"])
    read = "(canvas) => [...canvas.getContext('2d').getImageData(0, 0, 80, 60).data]"
    shown = np.reshape(page.locator("canvas").evaluate(read), (60, 80, 4))
    np.testing.assert_array_equal(shown[..., :3], 255 - pixels)


def test_a_clip_goes_to_a_plain_audio_model_and_its_output_can_be_played(page):
    page.get_by_label("Model", exact=True).select_option("affine")
    expect(page.get_by_text("/v2/models/affine/infer")).to_be_visible()
    with wave.open(file := io.BytesIO(), "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes((16384 * np.sin(np.arange(8000) * np.pi / 20)).astype("<i2").tobytes())
    choose(page, "inverted", "tone.wav", file.getvalue())
    expect(page.locator("#result")).to_contain_text(re.compile(r"sound \(1, 8000\).*0\.5000"))
    expect(page.locator("#result audio")).to_have_js_property("duration", 0.5)


def test_models_with_a_task_show_labels_vectors_and_transcripts(page, tmp_path):
    Image.new("RGB", (80, 60), (51, 0, 255)).save(image := io.BytesIO(), "PNG")
    choose(page, "colours", "blue.png", image.getvalue())
    shares = np.exp([1, 0.2, 0]) / np.exp([1, 0.2, 0]).sum()
    labels = zip(("<b>blue", "red", "green"), shares, strict=True)
    expect(page.locator(".score")).to_have_text([f"{label}{share:.1%}" for label, share in labels])
    page.screenshot(path=tmp_path / "labels.png")
    choose(page, "vectors", "blue.png", image.getvalue())
    expect(page.locator("#result")).to_contain_text("An embedding of 3 values")

    with wave.open(sound := io.BytesIO(), "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes(np.repeat([9000, -9000], 4000).astype("<i2").tobytes())
    choose(page, "signs", "step.wav", sound.getvalue())
    expect(page.locator("#result p").first).to_have_text("up")
    choose(page, "signs", "notes.wav", b"not a sound")
    expect(page.get_by_role("alert")).to_be_visible()


def test_a_reasoning_models_turns_go_through_its_template(browser, tmp_path):
    with serving_puppet(tmp_path) as server:
        page = browser.new_page()
        page.goto(server.url)
        for text in ("Name a city", "Hello"):
            send(page, text)
        expect(page.locator(".content")).to_have_text(['{"city": "Bern"}', "Hi there."])
        expect(page.locator(".reasoning div").first).to_have_text("Any will do.")
        page.close()
