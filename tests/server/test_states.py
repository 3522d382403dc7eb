"""Named states: a trained model continues one as it would the whole text."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from ssmrt.runtime import Generator, InputError, Limits, State
from ssmrt.server.storage import shelves
from tests.server.agents.scene import ANSWER, QUESTION, TOOL, serving_puppet, user
from tests.server.harness import launched, serving
from tests.server.toy_models import write_scripted

DOCUMENT = "import os\nimport sys\n\n\nclass Reader:\n    def __init__(self, path):\n" * 3
STORED = Path(__file__).parent / "stored" / "states"


def save(server, name, **fields):
    return server.post("/v1/states", json={"name": name, **fields})


def chat(server, *messages, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 12, **fields}
    return server.post("/v1/chat/completions", json=body).raise_for_status().json()


def said(reply):
    return reply["choices"][0]["message"]["content"]


def names(server):
    return [entry["name"] for entry in server.get("/v1/states").json()["data"]]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_document_is_continued_forked_and_extended(trained_server):
    server = trained_server
    card = save(server, "doc", prompt=DOCUMENT).json()
    assert (card["tokens"], card["model"]) == (len(DOCUMENT), "mamba2")
    for question in ("", "        self.", "    def "):
        reply = server.complete(question, state="doc").json()
        assert reply["choices"][0]["text"] == server.text(DOCUMENT + question)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(DOCUMENT) - 1
    save(server, "copy", state="doc").raise_for_status()
    save(server, "longer", state="doc", prompt="        self.").raise_for_status()
    assert server.delete("/v1/states/doc").json()["deleted"]
    assert server.text("", state="copy") == server.text(DOCUMENT)
    first = server.text("", state="longer", save_state="longer", max_tokens=5)
    rest = server.text("", state="longer", max_tokens=11)
    assert first + rest == server.text(DOCUMENT + "        self.")
    assert refusal(server.complete("a", state="doc")) == (404, "state_not_found")
    whole = server.text(f"{DOCUMENT}<user>x\n<assistant>", max_tokens=12)
    assert said(chat(server, user("x"), state="copy")) == whole


def test_a_chat_goes_on_from_its_state_in_every_api(trained_server):
    server, history = trained_server, [{"role": "system", "content": DOCUMENT}]
    save(server, "chat", messages=history).raise_for_status()
    for question in ("def f(x):", "return"):
        reply = chat(server, user(question), state="chat", save_state="chat")
        whole = chat(server, *history, user(question))
        assert (said(reply), reply["usage"]["total_tokens"]) == (
            said(whole),
            whole["usage"]["total_tokens"],
        )
        history += [user(question), {"role": "assistant", "content": said(reply)}]
    assert server.get("/v1/states/chat").json()["messages"] == 5

    expected, common = said(chat(server, *history, user("y"))), {"state": "chat", "temperature": 0}
    message = server.post(
        "/v1/messages", json={"messages": [user("y")], "max_tokens": 12, **common}
    )
    assert message.json()["content"][0]["text"] == expected
    asked = {"max_output_tokens": 12, "temperature": 0}
    response = server.post("/v1/responses", json={"input": "y", **asked, **common}).json()
    assert response["output"][0]["content"][0]["text"] == expected
    asked |= {"input": "z", "previous_response_id": response["id"]}
    history += [user("y"), {"role": "assistant", "content": expected}, user("z")]
    followed = server.post("/v1/responses", json=asked).json()
    assert followed["usage"]["input_tokens"] == chat(server, *history)["usage"]["prompt_tokens"]


def test_a_response_is_not_followed_from_a_state_that_has_moved_on(trained_server):
    def respond(previous=None, **fields):
        body = {"input": "a", "max_output_tokens": 2, "previous_response_id": previous, **fields}
        return trained_server.post("/v1/responses", json=body)

    first = respond(save_state="moving").json()["id"]
    fork = respond(first).json()["id"]
    second = respond(first, save_state="moving").json()["id"]
    for stale in (first, fork):
        assert refusal(respond(stale, save_state="moving")) == (400, "state_replaced")
    assert respond(second).is_success


def test_a_copy_needs_no_model_although_several_are_served(toys):
    with serving({"a": toys["scripted"], "b": toys["scripted"]}) as server:
        save(server, "first", model="b", prompt="s").raise_for_status()
        assert save(server, "copy", state="first").raise_for_status().json()["tokens"] == 1


def test_an_agent_sends_only_its_new_messages(tmp_path):
    with serving_puppet(tmp_path) as server:
        save(server, "a", messages=[user(QUESTION)], tools=[TOOL]).raise_for_status()
        asked = {"state": "a", "save_state": "a", "max_tokens": 400}
        calls = chat(server, **asked)["choices"][0]["message"]["tool_calls"]
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "sunny in"} for c in calls]
        assert len(calls) == 2 and said(chat(server, *results, **asked, tools=[TOOL])) == ANSWER


def test_a_download_is_a_state_file_and_any_state_file_can_be_uploaded(
    trained_server, trained, tmp_path
):
    server, path = trained_server, tmp_path / "state"
    save(server, "down", prompt=DOCUMENT)
    path.write_bytes(server.get("/v1/states/down/content").content)
    with Generator(trained, "cpu", 1) as local:
        state = local.prefill("    def ", state=State.load(path))
    assert (
        server.post("/v1/states/up/content", content=state.to_bytes()).json()["model"] == "mamba2"
    )
    assert server.text("", state="up") == server.text(DOCUMENT + "    def ")

    nans = {name: np.full_like(tensor, np.nan) for name, tensor in state.tensors.items()}
    for data, words in (
        (state.to_bytes()[:-1], "truncated"),
        (b"", "not a saved state"),
        (dataclasses.replace(state, fingerprint="x").to_bytes(), "does not have"),
        (dataclasses.replace(state, tensors={}).to_bytes(), "do not fit"),
        (dataclasses.replace(state, token_ids=(1, 999)).to_bytes(), "outside the vocabulary"),
        (dataclasses.replace(state, tensors=nans).to_bytes(), "NaN"),
    ):
        response = server.post("/v1/states/up/content", content=data)
        assert response.status_code == 400 and words in response.text
    assert server.get("/v1/states/up/content").content == state.to_bytes()


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "../a", "prompt": "a"},
        {"name": ".lock", "prompt": "a"},
        {"name": "a\n", "prompt": "a"},
        {"name": "a"},
        {"name": "a", "prompt": "a", "messages": [user("a")]},
        {"name": "a", "prompt": "a", "tools": [TOOL]},
    ],
)
def test_a_bad_request_saves_nothing(toy_server, fields):
    assert toy_server.post("/v1/states", json=fields).status_code == 400
    assert toy_server.complete("s", n=2, save_state="a").status_code == 400
    assert toy_server.post("/v1/states/.a/content", content=b"").status_code == 400
    assert names(toy_server) == []


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_key_has_its_own_states_and_quota(toys, tmp_path, in_folder):
    settings = {"state_quota_bytes": 1000, "max_named_states": 2, "api_key": ["one", "two"]}
    with serving(
        {"m": toys["scripted"]}, state_folder=tmp_path if in_folder else None, **settings
    ) as server:
        server.headers["Authorization"] = "Bearer one"
        assert save(server, "a", prompt="s").is_success
        assert refusal(save(server, "a", prompt="x" * 300)) == (413, "state_quota_exceeded")
        assert server.post("/v1/states/b/content", content=bytes(1001)).status_code == 413
        assert server.text("", state="a") == "ok END!x"
        assert save(server, "b", prompt="c").is_success and save(server, "b", prompt="h").is_success
        assert refusal(server.complete("s", save_state="c")) == (413, "state_quota_exceeded")

        server.headers["Authorization"] = "Bearer two"
        assert names(server) == []
        for method, path in (("GET", "a"), ("GET", "a/content"), ("DELETE", "a")):
            assert refusal(server.request(method, f"/v1/states/{path}")) == (404, "state_not_found")
        assert save(server, "a", prompt="h").is_success and server.text("", state="a") == "<b>"


def test_states_follow_their_key_across_a_restart(toys, tmp_path):
    models, folder = {"m": toys["scripted"]}, tmp_path / "states"
    with serving(models, state_folder=folder, api_key=["one", "two"]) as server:
        server.headers["Authorization"] = "Bearer one"
        save(server, "a", prompt="s").raise_for_status()
    assert not (folder / "v1").stat().st_mode & 0o077
    with serving(models, state_folder=folder, api_key=["two", "one"]) as server:
        server.headers["Authorization"] = "Bearer two"
        assert names(server) == []
        server.headers["Authorization"] = "Bearer one"
        assert server.text("", state="a") == "ok END!x"
    other = {"m": write_scripted(tmp_path / "other", fingerprint="other")}
    with serving(other, state_folder=folder, api_key="one") as server:
        server.headers["Authorization"] = "Bearer one"
        assert server.get("/v1/states/a").json()["model"] is None
        assert "different model" in server.complete("", state="a").json()["error"]["message"]
    (tmp_path / "file").touch()
    with (
        pytest.raises(InputError, match="cannot be written"),
        serving(models, state_folder=tmp_path / "file"),
    ):
        pass


def test_a_folder_of_the_first_layout_opens(toys, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "states")
    [response] = folder.glob("v1/open/responses/*.json")
    with serving({"m": toys["scripted"]}, state_folder=folder) as server:
        assert server.get("/v1/states/chat").json()["messages"] == 1
        assert said(chat(server, state="chat")) == "ok END!x"
        assert server.get(f"/v1/responses/{response.stem}").json()["status"] == "completed"


def test_names_that_windows_would_confuse_get_files_that_it_can_tell_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(shelves, "_ESCAPES_NAMES", True)
    shelf = shelves.FolderShelf(tmp_path, ".state")
    names = ("chat", "Chat", "CHAT", "nul", "NUL", "com1.old", "null")
    with shelf.locked():
        for name in names:
            shelf.write(name, name.encode())
    assert {name: shelf.read(name).decode() for name in shelf.stamps()} == {n: n for n in names}
    stems = {"chat", "^chat", "^c^h^a^t", "_nul", "^n^u^l", "_com1.old", "null"}
    assert {file.stem for file in tmp_path.glob("*.state")} == stems


def test_the_limit_on_prompts_counts_only_what_is_new(toys):
    with serving({"m": toys["scripted"]}, Limits(max_prompt_tokens=10)) as server:
        save(server, "a", prompt="x" * 10).raise_for_status()
        assert save(server, "a", state="a", prompt="x" * 10).json()["tokens"] == 20
        assert refusal(server.complete("x" * 11, state="a")) == (400, "context_length_exceeded")


@pytest.mark.slow
def test_replicas_share_a_folder_and_refuse_without_one(toys, tmp_path):
    replicated = (toys["scripted"], "--ray", "--replicas", 2, "--api-key", "one")
    headers = {"Authorization": "Bearer one"}
    with launched(*replicated, "--state-folder", tmp_path) as served:
        server = served.client
        server.headers.update(headers)
        for prompt, expected in (("h", "<b>"), ("s", "ok END!x")):
            save(server, "a", prompt=prompt).raise_for_status()
            assert {server.text("", state="a") for _ in range(6)} == {expected}
        data = server.get("/v1/states/a/content").content
        server.post("/v1/states/b/content", content=data).raise_for_status()
        assert server.delete("/v1/states/a").is_success and names(server) == ["b"]
        stored = server.post("/v1/responses", json={"input": "s"}).json()["id"]
        assert all(server.get(f"/v1/responses/{stored}").is_success for _ in range(6))
        streamed = {"messages": [user("s")], "max_tokens": 9, "stream": True}
        assert "event: message_stop" in server.post("/v1/messages", json=streamed).text
    with serving({"m": toys["scripted"]}, state_folder=tmp_path, api_key="one") as server:
        server.headers.update(headers)
        assert names(server) == ["b"]
    with launched(*replicated[:3], 1) as served:
        server = served.client
        assert refusal(save(server, "a", prompt="s")) == (400, "state_folder_required")
        assert server.post("/v1/responses", json={"input": "s"}).json()["store"] is False
        again = server.post("/v1/responses", json={"input": "s", "previous_response_id": stored})
        assert refusal(again) == (400, "state_folder_required")
