"""The log: a line for each request, as text or as JSON, and never a prompt or a reply."""

import dataclasses
import json
import logging
import re
from datetime import UTC, datetime
from typing import Literal

from ssmrt.runtime.errors import printable
from ssmrt.server.http.errors import HttpError
from ssmrt.server.http.exchange import Exchange

_log = logging.getLogger("ssmrt.server")

# A quotation that was cut short has no closing mark.
_QUOTATION = re.compile(r"""(?<!\w)(['"])((?:\\.|(?!\1).)*)\1?""", re.DOTALL)
# A message passes on the words of a template or a library after a clause and a colon.
_PASSED_ON = re.compile(r"^(\S+ \S+ [^:]+): .*", re.DOTALL)


class JsonFormatter(logging.Formatter):
    """One object on each line. A request's record has its fields as keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(level: str, form: Literal["text", "json"]) -> None:
    """Sends our records, and other libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(JsonFormatter() if form == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("ssmrt").setLevel(level.upper())


def log_request(
    level: int, exchange: Exchange, method: str, route: str, status: int, seconds: float
) -> None:
    if not _log.isEnabledFor(level):
        return
    details = {
        "status": status,
        "ms": round(seconds * 1e3, 1),
        "protocol": exchange.protocol,
        "model": exchange.model,
    }
    if exchange.usage is not None:
        counts = dataclasses.asdict(exchange.usage)
        details |= {key: counts[key] for key in ("prompt_tokens", "cached_tokens")} | counts
    details = {key: value for key, value in details.items() if value is not None}
    line = " ".join(f"{key}={value}" for key, value in details.items())
    if exchange.reason is not None:
        details["reason"] = exchange.reason
        line += f" reason={json.dumps(exchange.reason)}"
    fields = {"request": exchange.id, "method": method, "route": route, **details}
    _log.log(
        level, "request=%s %s %s %s", exchange.id, method, route, line, extra={"fields": fields}
    )


def reason_of(error: HttpError) -> str:
    """The cause that a message names, without its advice or the values that it quotes.

    The client gets the whole message. Of what the client wrote, only a field's name is kept here.
    """
    masked = _QUOTATION.sub(lambda m: m[0] if m[2] == error.param else "'...'", str(error))
    return printable(_PASSED_ON.sub(r"\1", masked.partition("; ")[0]))
