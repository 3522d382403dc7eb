"""Headless Chromium, and the browser example served to it on loopback."""

import contextlib
import http.server
import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "browser"

_PATIENCE = 120_000  # milliseconds; reached only when a test is failing
_QUIET = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_SOFTWARE_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]


@contextlib.contextmanager
def chromium(*, webgpu=False):
    """A context in which to open pages."""
    names = ["chromium", "chromium-browser", "google-chrome"]
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=_PATIENCE)
    with sync_playwright() as playwright:
        flags = _QUIET + (_SOFTWARE_WEBGPU if webgpu else ["--disable-gpu"])
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        context = browser.new_context(viewport={"width": 1000, "height": 760})
        context.set_default_timeout(_PATIENCE)
        yield context
        browser.close()


class _Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_example(root):
    """Links the example's files into the folder `root`, serves that, and gives its URL."""
    if not (EXAMPLE / "node_modules").is_dir():
        pytest.skip("needs onnxruntime-web; run 'npm install' in examples/browser")
    for path in EXAMPLE.iterdir():
        if path.name != "model":
            (root / path.name).symlink_to(path)
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *request: _Files(*request, directory=root)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
