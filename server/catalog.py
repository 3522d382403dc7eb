"""The models that a server holds, by name."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ssmrt.runtime import Generator, InputError, Limits, ModelError, Session
from ssmrt.runtime.backends import is_url
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.format.sources import hub_id, source_name
from ssmrt.runtime.host import available_memory
from ssmrt.runtime.remote.tensor_wire import DATATYPES
from ssmrt.server.http.errors import HttpError

ModelPath = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How to load each model."""

    device: str = "auto"
    threads: int | None = None
    limits: Limits = Limits(max_waiting=256, max_prompt_tokens=1 << 17)  # noqa: RUF009 - frozen
    max_run_bytes: int = 2 << 30
    """Host memory for one run of a model that is not a language model, or half of what is free."""


class Catalog:
    """Loaded models. Closing the catalog closes them."""

    def __init__(self, models: Mapping[str, Session | Generator]) -> None:
        self.models = dict(models)
        self.generators = {n: m for n, m in models.items() if isinstance(m, Generator)}
        self.sessions = {n: m.session if isinstance(m, Generator) else m for n, m in models.items()}
        for name, session in self.sessions.items():
            for spec in session.inputs:
                if spec.dtype is None or spec.dtype not in DATATYPES:
                    raise ModelError(
                        f"{name} cannot be served: HTTP has no form for input {spec.name!r}, {spec}"
                    )

    @classmethod
    def load(cls, models: Mapping[str, ModelPath], loading: Loading | None = None) -> Self:
        """Loads paths by name: a language model as a `Generator`, any other as a `Session`."""
        loading = loading or Loading()
        run_bytes = min(loading.max_run_bytes, available_memory() // 2)
        loaded: dict[str, Session | Generator] = {}
        with ExitStack() as opened:
            for name, path in models.items():
                if read_model_file(path).language is None:
                    loaded[name] = Session(
                        path, loading.device, loading.threads, max_run_bytes=run_bytes
                    )
                else:
                    loaded[name] = Generator(
                        path, loading.device, loading.threads, limits=loading.limits
                    )
                opened.callback(loaded[name].close)
            catalog = cls(loaded)
            for generator in catalog.generators.values():
                generator.warm_up()
            opened.pop_all()
        return catalog

    def digest(self) -> str:
        """Identifies the graphs, weights and tokenizers that were loaded."""
        parts = [session.digest for session in self.sessions.values()]
        parts += (getattr(model.tokenizer, "source", "") for model in self.generators.values())
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def session(self, name: str) -> Session:
        if name not in self.sessions:
            message = f"there is no model {name!r:.80}; this server has {', '.join(self.sessions)}"
            raise HttpError(404, message, param="model", code="model_not_found")
        return self.sessions[name]

    def generator(self, name: str | None) -> tuple[str, Generator]:
        """The named language model, or the only one when no name is given."""
        if not name and len(self.generators) > 1:
            message = f"name a model: this server has {', '.join(self.generators)}"
            raise HttpError(400, message, param="model")
        name = name or next(iter(self.generators or self.sessions))
        self.session(name)
        if name not in self.generators:
            message = f"{name} is not a language model; call /v2/models/{name}/infer"
            raise HttpError(400, message, param="model")
        return name, self.generators[name]

    def close(self) -> None:
        for model in self.models.values():
            model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def name_sources(models: ModelPath | Iterable[ModelPath]) -> dict[str, str]:
    """Absolute paths and hub ids, by their `source_name` or the NAME of `NAME=PATH`."""
    if isinstance(models, str | os.PathLike):
        models = [models]
    named: dict[str, str] = {}
    for model in (os.fspath(each) for each in models):
        name, equals, rest = model.partition("=")
        renamed = bool(equals) and not Path(model).exists()
        given = rest if renamed else model
        if is_url(given):
            raise InputError("a server loads local models only; give a folder or an .onnx file")
        if not renamed:
            name = source_name(given)
        if name in ("", ".", "..") or "/" in name or not name.isprintable():
            raise InputError(f"{name!r} cannot be a model's name in a URL; write NAME=PATH")
        if name in named:
            raise InputError(f"two models are both named {name!r}; write one as NAME=PATH")
        path = os.path.normpath(Path(given).expanduser().absolute())
        named[name] = given if hub_id(given) else path
    if not named:
        raise InputError("there is nothing to serve; give a folder or an .onnx file")
    return named
