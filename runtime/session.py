"""Running any ONNX model on named arrays, whole or as a stream."""

import os
import threading
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Self, cast

from numpy.typing import ArrayLike

from ssmrt.runtime.backends import SessionBackend, is_url
from ssmrt.runtime.cancellation import Cancellation
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.format.module_metadata import ModuleMetadata
from ssmrt.runtime.format.stream_axes import StreamAxes
from ssmrt.runtime.format.stream_end import END, End, ending
from ssmrt.runtime.format.task import Task
from ssmrt.runtime.native.dlpack import GpuTensor, borrow, gpu_layout, is_on_gpu, share
from ssmrt.runtime.ort.feeds import check_names, conform, find_states, list_names, zero_state
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.types.tensors import Array, StateSpec, TensorSpec

_ARRAY_LAYOUT = attrgetter("__class__", "shape", "dtype", "flags.num")
_LAYOUTS_REMEMBERED = 256


class Session:
    """One loaded model. Any number of threads may run it at once.

    `model` is an ONNX file, an exported folder or `http://host:port/name`. `device` is "auto",
    "cpu", "cuda", "cuda:N", "cpu:nodes", "cuda:nodes", "portable" or the name of an onnxruntime
    provider, such as our own "SsmrtExecutionProvider"; one that cannot be had raises `DeviceError`.
    `api_key` is for a server that asks for one. With `max_run_bytes`, inputs that need more host
    memory than that raise `InputError`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "auto",
        threads: int | None = None,
        *,
        api_key: str | None = None,
        max_run_bytes: int | None = None,
    ) -> None:
        if is_url(model):
            from ssmrt.runtime.remote import RemoteSession

            refuse_local_options(
                device=device != "auto",
                threads=threads is not None,
                max_run_bytes=max_run_bytes is not None,
            )
            self._attach(RemoteSession(str(model), api_key=api_key))
        else:
            self._attach(
                LoadedModel(read_model_file(model), device, threads, max_run_bytes=max_run_bytes)
            )

    def _attach(self, backend: SessionBackend) -> None:
        self._backend = backend
        self._inputs = {spec.name: spec for spec in backend.inputs}
        self._states = find_states(backend.inputs, backend.outputs)
        # A language model's pools have a row for each slot, which only the caller can count.
        self._is_packed = {"offsets", "past_lengths", "logit_rows"} <= self._inputs.keys()
        self._optional = set() if self._is_packed else {state.past for state in self._states}
        self._output_names = [spec.name for spec in backend.outputs]
        self._presents = {state.present for state in self._states}
        self._holds_back = END in self._states
        self._accepted: dict[tuple[object, ...], list[str]] = {}
        """The layouts of inputs that passed every check, each with the inputs to be converted."""
        self._accepted_on_gpu: set[tuple[object, ...]] = set()

    @property
    def device(self) -> str:
        """The device in use; never "auto"."""
        return self._backend.device

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._backend.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._backend.outputs

    @property
    def states(self) -> tuple[StateSpec, ...]:
        """The pairs of `past.*` input and `present.*` output."""
        return self._states

    @property
    def module_metadata(self) -> ModuleMetadata:
        """What export derived from the graph. Nothing is known of a model on a server."""
        model = self._backend
        return model.file.module if isinstance(model, LoadedModel) else ModuleMetadata()

    @property
    def task(self) -> Task | None:
        """The tokenizer, preprocessing and labels of a local model that has them."""
        return self._backend.file.task if isinstance(self._backend, LoadedModel) else None

    @property
    def digest(self) -> str | None:
        """Equal for two sessions that loaded the same graph and weights; None on a server's."""
        return self._backend.digest if isinstance(self._backend, LoadedModel) else None

    def run(
        self,
        inputs: Mapping[str, ArrayLike | GpuTensor],
        outputs: Sequence[str] | None = None,
        *,
        cancellation: Cancellation | None = None,
    ) -> dict[str, Any]:
        """Computes the named outputs, or else the `default_outputs`.

        An input may differ from the model's type in precision (float64 for float32, int64 for
        int32) but not in kind. A streaming model's `past.*` inputs default to zero. A run that
        is given none of them and asked for no `present.*` is a whole signal: nothing is held back.

        On a GPU, an input may be a DLPack tensor there, of exactly the model's type. Every output
        is then a `GpuTensor`, and neither is copied.

        `cancellation` lets another thread stop a local run on arrays.
        """
        if not outputs:
            names = self.default_outputs(inputs)
        else:
            names = [outputs] if isinstance(outputs, str) else list(outputs)
            check_names(names, self.outputs, "output")
        model = self._backend
        if self._accepted_on_gpu and gpu_layout(inputs) in self._accepted_on_gpu:
            return self._repeat_on_gpu(cast(LoadedModel, model), inputs, names)
        layout = _layout(inputs)
        if (converted := self._accepted.get(layout)) is not None:
            arrays = self._repeat(dict(inputs), converted, names, cancellation)
            return dict(zip(names, arrays, strict=True))

        feeds = self._feeds(inputs)
        is_alone = self._presents.isdisjoint(names) and self._optional.isdisjoint(inputs)
        if self._holds_back and is_alone:
            feeds = ending(feeds, End.AFTER_PIECE)
        if not isinstance(model, LoadedModel):
            return model.run(feeds, names)
        if any(isinstance(feed, GpuTensor) for feed in feeds.values()):
            return self._run_on_gpu(model, inputs, feeds, names)
        results = model.run(feeds, names, cancellation)
        # A language model's checks read the values too.
        if layout and len(inputs) == len(feeds) and model.layout is None:
            if len(self._accepted) >= _LAYOUTS_REMEMBERED:
                self._accepted.clear()
            self._accepted[layout] = [name for name in feeds if feeds[name] is not inputs[name]]
        return results

    def default_outputs(self, inputs: Mapping[str, object]) -> list[str]:
        """All outputs, but no state if the model holds steps back and `inputs` have none either."""
        if self._holds_back and isinstance(inputs, Mapping) and self._optional.isdisjoint(inputs):
            return [name for name in self._output_names if name not in self._presents]
        return [*self._output_names]

    def _repeat(
        self,
        feeds: dict[str, Any],
        converted: Sequence[str],
        outputs: Sequence[str],
        cancellation: Cancellation | None = None,
    ) -> list[Array]:
        """Runs on inputs whose layout has been accepted."""
        for name in converted:
            feeds[name] = conform(self._inputs[name], feeds[name])
        return cast(LoadedModel, self._backend).run_checked(feeds, outputs, cancellation)

    def _repeat_on_gpu(
        self, model: LoadedModel, inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> dict[str, GpuTensor]:
        gpu = model.placement.gpu
        values = {name: borrow(self._inputs[name], x, gpu) for name, x in inputs.items()}
        return model.run_checked_on_gpu(values, outputs)

    def _run_on_gpu(
        self,
        model: LoadedModel,
        inputs: Mapping[str, Any],
        feeds: Mapping[str, Any],
        outputs: Sequence[str],
    ) -> dict[str, GpuTensor]:
        results = model.run_on_gpu(feeds, outputs)
        is_all_shared = all(isinstance(feed, GpuTensor) for feed in feeds.values())
        if is_all_shared and model.layout is None and (layout := gpu_layout(inputs)):
            if len(self._accepted_on_gpu) >= _LAYOUTS_REMEMBERED:
                self._accepted_on_gpu.clear()
            self._accepted_on_gpu.add(layout)
        return results

    def _feeds(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            raise InputError(f"inputs must be a dict with the keys {list_names([*self._inputs])}")
        if not inputs.keys() <= self._inputs.keys():
            check_names([*inputs], self.inputs, "input")
        # What is not a tensor may be optional, which is left to onnxruntime to judge.
        absent = [s.name for s in self.inputs if s.name not in inputs and s.dtype is not None]
        if missing := [name for name in absent if name not in self._optional]:
            raise InputError(
                f"missing input {list_names(missing)}; '{missing[0]}' is {self._inputs[missing[0]]}"
            )
        shared = {name: self._share(name, v) for name, v in inputs.items() if is_on_gpu(v)}
        feeds: dict[str, Any] = {
            name: shared.get(name)
            or (inputs[name] if spec.dtype is None else conform(spec, inputs[name]))
            for name, spec in self._inputs.items()
            if name in inputs
        }
        return feeds | {name: zero_state(self._inputs[name], self.inputs, feeds) for name in absent}

    def _share(self, name: str, tensor: object) -> GpuTensor:
        model = self._backend
        if not (isinstance(model, LoadedModel) and model.placement.on_cuda):
            raise InputError(
                f"input '{name}' is on a GPU and the model is not; copy it to the host"
            )
        return share(self._inputs[name], tensor, model.placement.gpu)

    def stream(self) -> "Stream":
        """A new stream, for a model that was exported with its state."""
        if self._is_packed:
            raise InputError("this is a language model; stream from it with Generator")
        if not self._states:
            raise InputError("the model carries no state; export it with its state to stream it")
        return Stream(self)

    def release_memory(self) -> None:
        """Gives back the host memory that earlier runs took, which is otherwise kept for reuse."""
        if isinstance(self._backend, LoadedModel):
            self._backend.release_memory()

    def close(self) -> None:
        """Frees the model, or the connection to its server."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Stream:
    """Runs a causal model on one piece after another, with the result of running the whole."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.Lock()
        self._pasts = [state.past for state in session.states]
        presents = [state.present for state in session.states]
        outputs = [spec for spec in session.outputs if spec.name not in presents]
        self._names = [spec.name for spec in outputs]
        recorded = session.module_metadata.output_axes
        self._axes = StreamAxes(session.inputs, self._pasts, outputs, recorded)
        self._wanted = [*self._names, *presents]
        self._has_fixed_state = all(isinstance(n, int) for s in session.states for n in s.shape)
        self._state: dict[str, Array] = {}
        self._last: tuple[dict[str, ArrayLike], list[Array]] | None = None
        """The inputs and the outputs of the latest piece."""
        self._steady: tuple[tuple[object, ...], list[str]] | None = None
        """The layout of a piece that passed the checks with a state like the present one, and the
        inputs to be converted. It holds only while no caller can have changed that state."""

    @property
    def state(self) -> dict[str, Array]:
        """The `past.*` inputs of the next run; empty at the start. Copy it to fork the stream."""
        self._steady = None
        return self._state

    @state.setter
    def state(self, state: dict[str, Array]) -> None:
        self._state, self._steady, self._last = state, None, None

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The outputs that the next piece makes final. A failure leaves the state as it was."""
        piece = _as_dict(inputs)
        layout = _layout(piece)
        with self._lock:
            feeds, steady = self._state | piece, self._steady
            if steady is not None and steady[0] == layout:
                arrays = self._session._repeat(feeds, steady[1], self._wanted)
            else:
                self._axes.check_rows(piece, self._state)
                if (unchanged := self._skip_if_empty(piece)) is not None:
                    return unchanged
                arrays = list(self._session.run(feeds, self._wanted).values())
                converted = self._session._accepted.get(_layout(feeds))
                can_repeat = converted is not None and self._has_fixed_state
                self._steady = (layout, converted or []) if can_repeat else None
            self._state = dict(zip(self._pasts, arrays[len(self._names) :], strict=True))
            self._last = (piece, arrays)
        return dict(zip(self._names, arrays, strict=False))

    def flush(self, inputs: Mapping[str, ArrayLike] | None = None) -> dict[str, Array]:
        """Ends the signal, after a last piece if one is given, and starts again from zero state.

        Returns the rest of the outputs, which is empty along time if nothing was held back.
        """
        with self._lock:
            holds_back = END.past in self.state
            if inputs is not None:
                piece = _as_dict(inputs)
                self._axes.check_rows(piece, self.state)
                state = ending(self.state, End.AFTER_PIECE) if holds_back else self.state
                if (results := self._skip_if_empty(piece)) is None:
                    results = self._session.run(state | piece, self._names)
            elif self._last is None:
                if holds_back:
                    raise InputError("a forked stream needs a piece of its own; give flush one")
                results = {}
            elif holds_back:
                piece = self._last[0] | ending(self.state, End.BEFORE_PIECE)
                results = self._session.run(piece, self._names)
            else:
                results = self._nothing_more(self._last[1])
            self.state = {}
        return results

    def reset(self) -> None:
        """Starts again from zero state."""
        with self._lock:
            self.state = {}

    def _skip_if_empty(self, piece: dict[str, ArrayLike]) -> dict[str, Array] | None:
        """The outputs for a piece without steps, which only a graph that buffers can run."""
        if self._session._holds_back or not (self._has_fixed_state and self._axes.is_empty(piece)):
            return None
        self._session._feeds(self._state | piece)  # for its checks
        if self._last is None:
            return self._axes.before_any_step(piece)
        return self._nothing_more(self._last[1])

    def _nothing_more(self, latest: Sequence[Array]) -> dict[str, Array]:
        return self._axes.without_steps(dict(zip(self._names, latest, strict=False)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()


def _layout(inputs: Mapping[str, Any]) -> tuple[object, ...]:
    """All that the checks read of some numpy arrays, unless they convert one. Empty for any others.

    A stream repeats one layout of dozens of arrays, and checking each takes longer than a small
    model does.
    """
    try:
        return (*inputs, *map(_ARRAY_LAYOUT, inputs.values()))
    except (AttributeError, TypeError):
        return ()


def _as_dict(inputs: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InputError("inputs must be a dict of arrays by name")
    return dict(inputs)


def session_over(backend: SessionBackend) -> Session:
    """A session on a model that is already loaded."""
    session = Session.__new__(Session)
    session._attach(backend)
    return session


def backend_of(session: Session) -> SessionBackend:
    return session._backend


def refuse_local_options(**given: bool) -> None:
    """For a model on a server: raises if an option that only the server can set was given."""
    if names := [name for name, is_given in given.items() if is_given]:
        raise InputError(f"a server chooses its own {' and '.join(names)}; leave that out")
