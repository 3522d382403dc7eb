"""An app whose models can be replaced while it serves.

A new model is staged, which loads it beside the old one, and then committed, which sends new
requests to it. The old one is closed when the requests and sequences that began on it have ended.
"""

import asyncio
import gc
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ssmrt.runtime import SsmrtError
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.host import release_free_memory
from ssmrt.server.app import create_app
from ssmrt.server.catalog import Catalog, Loading
from ssmrt.server.service import Service
from ssmrt.server.settings import Settings

_RETIRE_SECONDS = 0.1


@dataclass(frozen=True)
class Release:
    """A set of models."""

    paths: Mapping[str, Path]
    digest: str
    """Their `Catalog.digest`."""


@dataclass(frozen=True)
class Change:
    """What a reload does."""

    release: Release
    """The models that are served after it."""
    replaced: list[str]
    failures: dict[str, str]
    """Why the new files of these models did not load."""


@dataclass
class _Staged:
    paths: dict[str, Path] = field(default_factory=dict)
    stamps: dict[str, object] = field(default_factory=dict)
    catalogs: dict[str, Catalog] = field(default_factory=dict)


class ServedModels:
    """Use it from the app's event loop, with one reload at a time."""

    def __init__(self, paths: Mapping[str, Path], loading: Loading, settings: Settings) -> None:
        self._paths, self._loading = dict(paths), loading
        self._stamps = {name: _stamp(path) for name, path in paths.items()}
        self._staged = _Staged()
        self._retiring: dict[asyncio.Task[None], Catalog] = {}
        self.app = create_app(Catalog.load(paths, loading), settings)

    @property
    def service(self) -> Service:
        service: Service = self.app.state.service
        return service

    @property
    def release(self) -> Release:
        return Release(self._paths, self.service.catalog.digest())

    async def reload(self, paths: Mapping[str, Path]) -> Change:
        change = await self.stage(paths)
        self.commit()
        return change

    async def stage(self, paths: Mapping[str, Path]) -> Change:
        """Loads those of the models whose files have changed. One that fails stays as it is."""
        await asyncio.to_thread(self.discard)
        failures = {}
        for name, path in paths.items():
            try:
                await asyncio.to_thread(self._stage_one, name, path)
            except Exception as error:  # noqa: BLE001 - whatever it is, the old model must serve on
                failures[name] = str(error) if isinstance(error, SsmrtError) else repr(error)
        release = Release(self._paths | self._staged.paths, self._next_catalog().digest())
        return Change(release, list(self._staged.paths), failures)

    def commit(self) -> None:
        old, staged = self.service, self._staged
        if not staged.paths:
            return
        self.app.state.service = old.successor(self._next_catalog())
        self._paths, self._staged = self._paths | staged.paths, _Staged()
        self._stamps |= staged.stamps
        for name in staged.paths:
            retiring = asyncio.create_task(self._retire(name, old))
            self._retiring[retiring] = Catalog({name: old.catalog.models[name]})
            retiring.add_done_callback(self._forget)

    def discard(self) -> None:
        staged, self._staged = self._staged, _Staged()
        for catalog in staged.catalogs.values():
            catalog.close()

    def close(self) -> None:
        self.discard()
        for catalog in (*self._retiring.values(), self.service.catalog):
            catalog.close()

    def _stage_one(self, name: str, path: Path) -> None:
        if (stamp := _stamp(path)) != self._stamps[name]:
            self._staged.catalogs[name] = Catalog.load({name: path}, self._loading)
            self._staged.paths[name], self._staged.stamps[name] = path, stamp

    def _next_catalog(self) -> Catalog:
        staged = {name: catalog.models[name] for name, catalog in self._staged.catalogs.items()}
        return Catalog(self.service.catalog.models | staged)

    async def _retire(self, name: str, old: Service) -> None:
        graph = old.graphs[name]
        while graph.is_in_use:
            await asyncio.sleep(_RETIRE_SECONDS)
        self.service.graphs[name].predecessors.remove(graph)
        await asyncio.to_thread(old.catalog.models[name].close)

    def _forget(self, retiring: asyncio.Task[None]) -> None:
        if not retiring.cancelled():  # or the server is stopping, and `close` comes next
            del self._retiring[retiring]
            asyncio.get_running_loop().call_soon(_free_memory)


def _stamp(path: Path) -> object:
    """A value that changes whenever one of the model's files does, or a link to one."""
    file = read_model_file(path)
    return file.graph_file, file.side_files, file.tokenizer_file


def _free_memory() -> None:
    """An engine's parts refer to each other, and may wait long for a full collection."""
    gc.collect()
    release_free_memory()
