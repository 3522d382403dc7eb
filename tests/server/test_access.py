"""Which hosts and web pages may call a server. Every connection goes to 127.0.0.1."""

import contextlib
import http.server
import logging
import os
import threading

import pytest
from starlette.testclient import TestClient

from ssmrt.runtime import InputError
from ssmrt.server import Settings, create_app
from tests.chromium import chromium
from tests.server.harness import eventually, launched, serving

ALLOWED = "https://chat.example"
FORWARDED = {"X_Forwarded_For": "127.0.0.1", "X_Forwarded_Proto": "https"}


def status(server, **headers):
    """The same for a GET and a POST, or this fails."""
    port = server.base_url.port
    headers = {name.replace("_", "-"): text.format(port=port) for name, text in headers.items()}
    got = server.get("/v1/models", headers=headers).status_code
    assert server.post("/v1/completions", json={"prompt": "s"}, headers=headers).status_code == got
    return got


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Host": "localhost:{port}", "Origin": "http://localhost:{port}"}, 200),
        ({"Host": "[::1]:9000", "Origin": "http://[::1]:9000"}, 200),  # a forwarded port
        ({"Host": "LocalHost"}, 200),
        ({"Origin": "https://proxy.example", "Sec_Fetch_Site": "same-origin"}, 200),
        ({"Host": "rebind.example:{port}"}, 403),
        ({"Host": "rebind.example", "Origin": "http://rebind.example"}, 403),
        ({"Host": "rebind.example", "Sec_Fetch_Site": "same-origin"}, 403),
        ({"Host": "rebind.example:{port}", **FORWARDED}, 403),
        ({"Host": "rebind.example:9000", **FORWARDED}, 403),
        ({"Host": "rebind.example", "Origin": "http://rebind.example", **FORWARDED}, 403),
        ({"Host": "proxy.example", **FORWARDED}, 200),
        ({"Host": "proxy.example", "Origin": "https://proxy.example", **FORWARDED}, 200),
        ({"Host": "proxy.example", "Origin": "https://other.example", **FORWARDED}, 403),
        ({"Host": "localhost.rebind.example"}, 403),
        ({"Host": "127.0.0.1.rebind.example"}, 403),
        ({"Host": "rebind.example@localhost"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1", "Sec_Fetch_Site": "same-site"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_a_keyless_server_answers_only_to_its_own_host_and_origin(toy_server, headers, expected):
    assert status(toy_server, **headers) == expected


def test_a_post_from_another_site_is_refused_even_without_its_origin(toy_server):
    headers = {"Sec-Fetch-Site": "cross-site"}
    assert toy_server.post("/tokenize", json={"prompt": "s"}, headers=headers).status_code == 403


def test_an_allowed_origin_also_names_a_proxys_host(toys):
    with serving({"m": toys["scripted"]}, allowed_origins=["HTTPS://Chat.example:443/"]) as server:
        assert status(server, Origin=ALLOWED) == 200
        assert status(server, Host="chat.example", Origin=ALLOWED) == 200
        assert status(server, Origin="http://chat.example") == 403
        assert status(server, Host="other.example") == 403


def test_a_preflight_needs_no_key_and_a_refused_one_says_why(toys, caplog):
    caplog.set_level(logging.INFO, "ssmrt.server")
    asked = {
        "Access-Control-Request-Method": "DELETE",
        "Access-Control-Request-Headers": "x-api-key,anthropic-version",
    }
    with serving({"m": toys["scripted"]}, api_key="k", allowed_origins=[ALLOWED]) as server:
        allowed = server.options("/v1/models", headers={"Origin": ALLOWED, **asked})
        refused = server.options("/v1/models", headers={"Origin": "https://x.example", **asked})
        eventually(lambda: "a web page from https://x.example may not call" in caplog.text)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ALLOWED)
    assert "x-api-key" in allowed.headers["access-control-allow-headers"]
    assert "--allow-origin https://x.example" in refused.json()["error"]["message"]
    assert "access-control-allow-origin" not in refused.headers


@pytest.mark.parametrize("url", ["chat.example", "https://chat.example/app", "null", "https://*.a"])
def test_an_allowed_origin_must_be_an_origin(url):
    with pytest.raises(InputError, match="is not an origin"):
        Settings(allowed_origins=[url])


def test_with_a_key_any_host_will_do_but_not_any_origin(toys):
    environment = os.environ | {"SSMRT_API_KEY": "one\ntwo"}
    with launched(toys["scripted"], env=environment) as served:
        for key, expected in (("one", 200), ("two", 200), ("three", 401)):
            served.client.headers["Authorization"] = f"Bearer {key}"
            assert status(served.client, Host="chat.example", Origin=ALLOWED) == expected
            assert status(served.client, Origin=ALLOWED) == 403


def test_an_embedded_app_answers_the_test_client(toy_server):
    with TestClient(create_app(toy_server.catalog)) as client:
        assert status(client) == status(client, Origin="http://testserver") == 200
        assert status(client, Origin=ALLOWED) == 403


def test_a_browser_lets_only_an_allowed_page_read_replies_and_errors(toys):
    class BlankPage(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    call = """([url, key]) => fetch(url + "/v1/completions", {
        method: "POST",
        headers: {"Authorization": "Bearer " + key, "Content-Type": "application/json"},
        body: JSON.stringify({prompt: "s", temperature: 0}),
    }).then(reply => [reply.status, reply.headers.has("X-Request-ID")], () => "blocked")"""

    @contextlib.contextmanager
    def site():
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as pages:
            threading.Thread(target=pages.serve_forever, args=[0.05], daemon=True).start()
            yield f"http://127.0.0.1:{pages.server_port}"
            pages.shutdown()

    with (
        chromium() as browser,
        site() as allowed,
        site() as other,
        serving({"m": toys["scripted"]}, api_key="k", allowed_origins=[allowed]) as server,
    ):
        page = browser.new_page()
        page.goto(allowed)
        assert page.evaluate(call, [server.url, "k"]) == [200, True]
        assert page.evaluate(call, [server.url, "wrong"]) == [401, True]
        page.goto(other)
        assert page.evaluate(call, [server.url, "k"]) == "blocked"
