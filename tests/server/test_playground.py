"""The playground page, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from tests.chromium import chromium
from tests.server.harness import eventually, serving


@pytest.fixture
def page():
    with chromium() as browser:
        yield browser.new_page()


def test_a_visitor_unlocks_picks_a_model_streams_and_stops(page, toys, trained, upstream, tmp_path):
    urls, faults = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Security Policy" in message.text and faults.append(message))
    models = {"<i>toy": toys["scripted"], "affine": toys["affine"], "mamba2": trained}

    def generate(prompt, max_tokens):
        page.get_by_label("Prompt").fill(prompt)
        page.get_by_label("Max tokens").fill(str(max_tokens))
        page.get_by_role("button", name="Generate").click()

    with serving(models, api_key="sesame") as server:
        assert page.goto(server.url).status == 401
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#model option")).to_have_text(["<i>toy", "mamba2"])
        page.get_by_label("Temperature").fill("0")

        generate("h", 9)
        expect(page.locator("#ending")).to_have_text("the model")
        expect(page.locator("#text")).to_have_text("<b>")

        generate("a", 2_000_000)
        expect(page.get_by_role("alert")).to_contain_text("lower max_tokens")

        generate("a", 1_000_000)
        expect(page.locator("#text")).to_contain_text("aaaa")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#ending")).to_have_text("you")
        eventually(lambda: server.catalog.generators["<i>toy"].statistics().running == 0)

        prompt, reply = (bytes(upstream[k].tolist()).decode() for k in ("prompt_ids", "greedy_ids"))
        page.locator("#model").select_option("mamba2")
        page.locator("#mode").select_option("text")
        generate(prompt, 48)
        expect(page.locator("#ending")).to_have_text("max tokens")
        expect(page.get_by_role("button", name="Generate")).to_be_visible()
        assert page.locator("#reply").text_content() == prompt + reply
        assert page.locator("#count").text_content() == "48"
        assert float(page.locator("#rate").text_content()) > 0
        page.screenshot(path=tmp_path / "playground.png")

    assert not faults
    assert all(url.startswith(server.url) for url in urls)
