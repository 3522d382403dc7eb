"""The page at `/`. Its files are sent as one, which its security policy keeps from loading more."""

import base64
import functools
import hashlib
from importlib import resources

from starlette.responses import HTMLResponse, Response

_PARTS = {
    "style": ["page.css"],
    "script": [
        "elements.js",
        "server.js",
        "markdown.js",
        "chat.js",
        "tensors.js",
        "files.js",
        "page.js",
    ],
}
_POLICY = (
    "default-src 'none'",
    "connect-src 'self'",
    "img-src data: blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)


def page(status: int = 200) -> Response:
    html, policy = _read()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy})


@functools.cache
def _read() -> tuple[str, str]:
    folder, policy = resources.files(__name__), list(_POLICY)
    html = (folder / "page.html").read_text(encoding="utf-8")
    for tag, names in _PARTS.items():
        content = "\n".join((folder / name).read_text(encoding="utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{content}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return html, "; ".join(policy)
