"""The front's side of the replicas: it relays requests to them, watches them and reloads them."""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from prometheus_client.core import Metric
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from ssmrt.runtime import ModelError, SsmrtError
from ssmrt.server.http.bodies import off_loop, parse_json
from ssmrt.server.http.errors import HttpError
from ssmrt.server.http.exchange import Exchange, exchange_of
from ssmrt.server.inference.requests import RequestParameters, json_length
from ssmrt.server.reloading.models import Change
from ssmrt.server.replicas.cluster import Deployment
from ssmrt.server.replicas.placement import Member, Placement, sequence_lost
from ssmrt.server.replicas.prefixes import Prefix, Prompted, response_prefix
from ssmrt.server.replicas.replica import Batch, Relayed
from ssmrt.server.settings import Settings

_log = logging.getLogger("ssmrt.server")
_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/[^/]+)?/infer")
_TEXT_PATH = re.compile(
    r"/v1/(completions|chat/completions|responses|messages)|/ssmrt/v1/models/[^/]+/generate"
)
_RESPONSE_ID = re.compile(rb'"id": ?"(resp_[\w-]{1,100})"')
_SPENT_HEADERS = (
    b"authorization",
    b"x-api-key",
    b"content-encoding",
    b"content-length",
    b"x-request-id",
)
_METRICS_SECONDS = 5


class _Addressed(BaseModel):
    """As much of an inference request as says where it must go."""

    parameters: RequestParameters = RequestParameters()


class _ReplicaLost(Exception):
    """The replica died, perhaps because of this request."""


class _NotStarted(_ReplicaLost):
    """The replica turned the request away unread, so another can safely take it."""


class Relay:
    """An ASGI app, for the requests that the front has admitted."""

    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        self._handles, self._release = deployment.handles, deployment.release
        self._settings = settings
        self.placement = Placement(len(self._handles), settings.idle_seconds)

    @contextlib.asynccontextmanager
    async def watching(self, _: FastAPI) -> AsyncIterator[None]:
        watchers = [asyncio.create_task(self._watch(member)) for member in self.placement.members]
        yield
        for watcher in watchers:
            watcher.cancel()
        await asyncio.wait(watchers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = exchange_of(scope)
        headers = [pair for pair in scope["headers"] if pair[0] not in _SPENT_HEADERS]
        headers.append((b"x-request-id", exchange.id.encode()))
        request = Relayed(
            scope["method"],
            scope["path"],
            scope["query_string"],
            headers,
            exchange.body,
            exchange.client,
            self._release.digest,
        )
        if infer := _INFER_PATH.fullmatch(request.path):
            parameters = await off_loop(len(request.body), lambda: self._parameters(request))
            if parameters.sequence_id:
                await self._step(infer[1], parameters, request, exchange, send)
                return
        prefixes: Sequence[Prefix] = ()
        if len(self._handles) > 1 and _TEXT_PATH.fullmatch(request.path):
            prefixes = await off_loop(len(request.body), lambda: self._prefixes(request))
        await self._forward_to_any(request, prefixes, exchange, send)

    async def _forward_to_any(
        self, request: Relayed, prefixes: Sequence[Prefix], exchange: Exchange, send: Send
    ) -> None:
        """A request that a lost replica had begun is not sent on, as it may kill the next one."""
        for _ in range(2):
            member = self.placement.member_for(prefixes)
            try:
                await self._forward(member, request, exchange, send)
                return
            except _ReplicaLost as loss:
                member.heard = -math.inf  # so that the next try goes elsewhere
                is_harmless = isinstance(loss, _NotStarted) or request.method == "GET"
                if exchange.status is not None or not is_harmless:
                    break
        raise HttpError(
            503,
            "the replica was lost while it ran this request; if that happens again, the request "
            "is the likely cause",
            code="replica_lost",
            headers={"X-Should-Retry": "false"},  # or OpenAI's clients send it twice more
        )

    async def metrics(self) -> dict[int, list[Metric]]:
        async def read(member: Member) -> list[Metric]:
            with contextlib.suppress(TimeoutError, _ReplicaLost), self._calling():
                async with asyncio.timeout(_METRICS_SECONDS):
                    return list(await self._handles[member.index].metrics.remote())
            return []

        up = [member for member in self.placement.members if member.answers]
        return dict(zip((m.index for m in up), await asyncio.gather(*map(read, up)), strict=True))

    async def reload(self, paths: Mapping[str, Path]) -> Change:
        """The replicas change their models only if all have loaded the same ones.

        One that is down, or is lost meanwhile, catches up through its lifeline.
        """
        up = [member for member in self.placement.members if member.up]
        changes: list[Change] = await self._ask_each(up, "stage", paths)
        if not changes:
            raise SsmrtError("no replica is running; reload when one is back")
        if len({change.release.digest for change in changes}) > 1:
            await self._ask_each(up, "discard")
            failures = (why for change in changes for why in change.failures.values())
            reason = next(failures, "give every node the same files")
            raise ModelError(f"the replicas did not load the same models; {reason}")
        await self._ask_each(up, "commit")
        self._release = changes[0].release
        return changes[0]

    async def _ask_each(self, members: list[Member], method: str, *arguments: object) -> list[Any]:
        """The answers of those that are not lost first."""

        async def ask(member: Member) -> list[Any]:
            with contextlib.suppress(_ReplicaLost), self._calling():
                handle = self._handles[member.index].options(method_name=method)
                response: Any = handle.remote(*arguments)
                answer, losses = asyncio.ensure_future(response), member.losses
                while not answer.done() and member.losses == losses:
                    await asyncio.wait([answer], timeout=1)
                if not answer.cancel():  # or Serve would hold the call for a replacement
                    return [answer.result()]
            return []

        return [answer for found in await asyncio.gather(*map(ask, members)) for answer in found]

    def _prefixes(self, request: Relayed) -> list[Prefix]:
        try:
            asked = parse_json(Prompted, request.body, self._settings)
        except SsmrtError:
            return []  # any replica can say what is wrong with it
        return asked.prefixes(request.path, request.client)

    def _parameters(self, request: Relayed) -> RequestParameters:
        try:
            length = json_length(Headers(raw=request.headers), request.body, self._settings)
            return parse_json(_Addressed, request.body[:length], self._settings).parameters
        except SsmrtError:
            return RequestParameters()  # any replica can say what is wrong with it

    async def _step(
        self, model: str, asked: RequestParameters, request: Relayed, exchange: Exchange, send: Send
    ) -> None:
        placement, sequence = self.placement, (model, request.client, asked.sequence_id)
        home = placement.home_of(sequence, start=asked.sequence_start)
        member = home or placement.any_member()
        placement.keep(sequence, member)
        losses = member.losses
        try:
            await self._forward(member, request, exchange, send)
        except _ReplicaLost:
            raise sequence_lost() from None
        finally:
            is_open = home is not None or exchange.status == 409
            if exchange.status == 200:
                is_open = not asked.sequence_end
            if not is_open:
                placement.forget(sequence)
            elif member.losses == losses:
                placement.keep(sequence, member)

    async def _forward(
        self, member: Member, request: Relayed, exchange: Exchange, send: Send
    ) -> None:
        member.open_requests += 1
        awaits_id = request.path == "/v1/responses"
        try:
            async with contextlib.aclosing(self._call(member, "answer", request)) as batches:
                batch: Batch
                async for batch in batches:
                    if (report := batch.report) is not None:
                        exchange.route, exchange.model = report.route, report.model
                        exchange.usage, exchange.outcome = report.usage, report.outcome
                        exchange.reason = report.reason
                    for message in batch.messages:
                        if awaits_id and (found := _RESPONSE_ID.search(message.get("body", b""))):
                            stored = response_prefix(found[1].decode(), request.client)
                            self.placement.remember([stored], member)
                            awaits_id = False
                        await send(_untagged(message))
            if exchange.status is None:
                raise _NotStarted
        finally:
            member.open_requests -= 1

    async def _watch(self, member: Member) -> None:
        while True:
            try:
                await self._listen(member)
            except _ReplicaLost:
                if member.up:
                    _log.warning("replica %d was lost; Ray Serve is replacing it", member.index)
                    self.placement.lose(member)
                await asyncio.sleep(0.5)

    async def _listen(self, member: Member) -> None:
        """Returns after a reload. While Serve replaces a lost replica, it waits for the new one."""
        release, reported = self._release, None
        async with contextlib.aclosing(self._call(member, "lifeline", release)) as beats:
            async for obstacle in beats:
                if obstacle is None and not member.up:
                    _log.info("replica %d is back", member.index)
                elif obstacle and obstacle != reported:
                    _log.error("replica %d stays down: %s", member.index, obstacle)
                member.up, member.heard, reported = obstacle is None, time.monotonic(), obstacle
                if self._release is not release:
                    return

    async def _call(
        self, member: Member, method: str, *arguments: object
    ) -> AsyncGenerator[Any, None]:
        """The items of a streaming call. Leaving early cancels it."""
        handle = self._handles[member.index].options(method_name=method, stream=True)
        response: Any = handle.remote(*arguments)
        ended = False
        try:
            with self._calling():
                async for item in response:
                    yield item
            ended = True
        finally:
            if not ended:
                response.cancel()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        from ray.exceptions import RayError
        from ray.serve.exceptions import RayServeException

        try:
            yield
        except (RayError, RayServeException):
            raise _ReplicaLost from None


def _untagged(message: Message) -> Message:
    """Without the replica's request id header, as the front's gateway adds the same one."""
    if "headers" not in message:
        return message
    return {
        **message,
        "headers": [pair for pair in message["headers"] if pair[0] != b"x-request-id"],
    }
