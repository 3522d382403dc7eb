"""The page at `/`: one file, which its security policy keeps from loading any other."""

import base64
import functools
import hashlib
import re
from importlib import resources

from starlette.responses import HTMLResponse, Response


def page(status: int = 200) -> Response:
    html, policy = _read()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy})


@functools.cache
def _read() -> tuple[str, str]:
    html = (resources.files("ssmrt.server") / "playground.html").read_text(encoding="utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return html, "; ".join(policy)
