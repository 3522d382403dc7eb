"""One model as the Open Inference Protocol sees it: tensors in, tensors out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ssmrt.runtime import InputError, Session
from ssmrt.runtime.format.stream_end import END, End, ending
from ssmrt.runtime.ort.feeds import list_names
from ssmrt.runtime.remote.tensor_wire import DATATYPES, ModelMetadata, TensorMetadata
from ssmrt.server.http.errors import HttpError
from ssmrt.server.inference.batching import Batcher, Tensors
from ssmrt.server.inference.requests import RequestParameters, check_reply, check_size
from ssmrt.server.inference.sequences import Sequences
from ssmrt.server.settings import Settings

VERSION = "1"


class Graph:
    """`packed` marks a language model, whose first axis counts tokens rather than requests."""

    def __init__(self, name: str, session: Session, settings: Settings, *, packed: bool) -> None:
        self.name, self._session, self._settings = name, session, settings
        self.batcher = Batcher(name, session, settings, joinable=not packed)
        self.sequences = [Sequences(settings) for _ in range(max(len(settings.api_keys), 1))]
        """Each client's own."""
        self.predecessors: list[Graph] = []
        """Those that reloads have replaced, and that are still in use."""
        self.open_requests = 0
        self.streams = bool(session.states) and not packed
        self._outputs = {
            s.name: s for s in session.outputs if s.dtype is not None and s.dtype in DATATYPES
        }
        pasts = {state.past for state in session.states if self.streams}
        self.metadata = ModelMetadata(
            name=name,
            versions=[VERSION],
            platform="onnx_onnxv1",
            inputs=[TensorMetadata.of(s, optional=s.name in pasts) for s in session.inputs],
            outputs=list(map(TensorMetadata.of, self._outputs.values())),
            device=session.device,
            generates=packed,
        )

    @property
    def is_in_use(self) -> bool:
        return self.open_requests > 0 or any(self.sequences)

    def succeed(self, replaced: "Graph") -> None:
        """They share the list, as a request on the replaced one may continue an older sequence."""
        self.predecessors = replaced.predecessors
        self.predecessors.append(replaced)

    async def infer(
        self,
        feeds: Tensors,
        outputs: Sequence[str],
        parameters: RequestParameters,
        client: int = 0,
        is_binary: Callable[[str], bool] = lambda _: True,
    ) -> Tensors:
        """The named outputs; with none named, all but the state that a sequence leaves here."""
        # A sequence stays on the model that began it, as its state means nothing to other weights.
        graphs = (self, *self.predecessors)
        holder = next((g for g in graphs if parameters.sequence_id in g.sequences[client]), self)
        if holder is not self:
            return await holder.infer(feeds, outputs, parameters, client, is_binary)
        for name in outputs:
            if name not in self._outputs:
                known = list_names(list(self._outputs))
                raise InputError(f"there is no output {name!r:.80}; there are {known}")
        outputs = list(dict.fromkeys(outputs))
        check_size("the outputs", self._output_bytes(feeds), self._settings)
        self._check_tokens(feeds)
        if not parameters.sequence_id:
            outputs = outputs or self._session.default_outputs(feeds)
            results = await self.batcher.run(feeds, outputs, client)
            check_reply(results, is_binary, self._settings)
            return results
        if not self.streams:
            raise InputError(f"{self.name} is not a streaming model; leave out sequence_id")
        return await self._step(client, feeds, outputs, parameters, is_binary)

    async def _step(
        self,
        client: int,
        feeds: Tensors,
        outputs: Sequence[str],
        parameters: RequestParameters,
        is_binary: Callable[[str], bool],
    ) -> Tensors:
        """Advances a sequence. A step that fails, or whose client leaves, changes nothing."""
        pasts = {state.present: state.past for state in self._session.states}
        outputs = outputs or [name for name in self._outputs if name not in pasts]
        sequences, key = self.sequences[client], parameters.sequence_id
        async with sequences.turn(key, start=parameters.sequence_start) as stored:
            state = {name: array for name, array in stored.items() if name in pasts.values()}
            if parameters.sequence_end and END.past in state:
                state = ending(state, End.AFTER_PIECE if feeds else End.BEFORE_PIECE)
                feeds = feeds or {name: stored[name] for name in stored.keys() - state.keys()}
            elif parameters.sequence_end and not feeds:
                sequences.store(key, None)
                return {}
            self._check_rows(feeds, state)
            wanted = {*outputs} if parameters.sequence_end else {*outputs, *pasts}
            results = await self.batcher.run({**state, **feeds}, sorted(wanted), client)
            reply = {name: results[name] for name in outputs}
            check_reply(reply, is_binary, self._settings)
            if parameters.sequence_end:
                sequences.store(key, None)
                return reply
            state = {past: results[present] for present, past in pasts.items()}
            if _is_spoilt(state, feeds):
                message = "these inputs put NaN or infinity in the state, so the step was undone"
                raise HttpError(422, message)
            # An end that brings no inputs of its own flushes the stream with these.
            sequences.store(key, {**feeds, **state} if END.past in state else state)
        return reply

    def _check_tokens(self, feeds: Tensors) -> None:
        """A language model's run is not in a limited arena, so its tokens are limited instead."""
        limit = self._settings.max_packed_tokens
        if self.metadata.generates and "input_ids" in feeds and feeds["input_ids"].size > limit:
            message = f"input_ids is over the limit of {limit} tokens for one tensor request"
            raise HttpError(413, f"{message}; send them in several, with the state between")

    def _check_rows(self, feeds: Tensors, state: Tensors) -> None:
        """A graph may broadcast one row of state over several, which no client means."""
        batch_axes = {
            spec.shape[0] for spec in self._session.inputs if spec.name in state and spec.shape
        }
        for spec in self._session.inputs:
            if (
                spec.name in feeds
                and spec.shape
                and isinstance(spec.shape[0], str)
                and spec.shape[0] in batch_axes
            ):
                rows = len(next(iter(state.values())))
                if feeds[spec.name].shape[:1] != (rows,):
                    raise InputError(
                        f"the sequence started with {rows} row(s); keep that in {spec.name!r}"
                    )

    def _output_bytes(self, feeds: Tensors) -> int:
        """The outputs' size, as far as the names of free sizes tell it before the run."""
        sizes: dict[str | None, int] = {}
        for spec in self._session.inputs:
            if spec.name in feeds:
                pairs = zip(spec.shape or (), feeds[spec.name].shape, strict=False)
                sizes |= {name: size for name, size in pairs if isinstance(name, str)}
        return sum(
            spec.dtype.itemsize
            * math.prod(d if isinstance(d, int) else sizes.get(d, 1) for d in spec.shape or ())
            for spec in self._outputs.values()
            if spec.dtype is not None
        )


def _is_spoilt(state: Tensors, feeds: Tensors) -> bool:
    """A model may keep an infinity of its own, such as the maximum of no values. One that holds
    steps back may keep anything for the steps before its start."""
    if all(np.isfinite(array).all() for array in state.values()):
        return False
    numbers = [array for array in feeds.values() if array.dtype.kind not in "OSU"]
    has_nan = END.past not in state and any(np.isnan(array).any() for array in state.values())
    return has_nan or not all(np.isfinite(array).all() for array in numbers)


class GraphMetrics(Collector):
    def __init__(self, graphs: Mapping[str, Graph]) -> None:
        self.graphs = graphs

    def collect(self) -> Iterator[Metric]:
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        families: tuple[GaugeMetricFamily | CounterMetricFamily, ...] = (
            gauge("ssmrt_infer_waiting", "Tensor requests that wait for a run.", labels=["model"]),
            counter("ssmrt_infer_requests", "Tensor requests that have run.", labels=["model"]),
            counter("ssmrt_infer_runs", "The runs that they shared.", labels=["model"]),
            gauge("ssmrt_sequences", "Open sequence ids.", labels=["model"]),
            gauge("ssmrt_sequence_bytes", "The size of their state.", labels=["model"]),
            counter("ssmrt_sequences_expired", "Sequences forgotten as idle.", labels=["model"]),
        )
        for name, graph in self.graphs.items():
            batcher = graph.batcher
            sequences = [own for each in (graph, *graph.predecessors) for own in each.sequences]
            values = [batcher.waiting, batcher.requests, batcher.runs]
            values += [sum(map(len, sequences)), sum(s.nbytes for s in sequences)]
            values.append(sum(s.expired for s in sequences))
            for family, value in zip(families, values, strict=True):
                family.add_metric([name], value)
        yield from families
