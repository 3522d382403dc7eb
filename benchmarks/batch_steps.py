"""A model's steps through the batch level of the C API, with no engine around them."""

import ctypes
from array import array
from dataclasses import dataclass

import numpy as np

from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.native import binding, handles
from ssmrt.runtime.ort.loaded_model import LoadedModel

_GREEDY = (binding.SsmrtSampling * 16)(
    *[binding.SsmrtSampling(top_p=1, repetition_penalty=1, logprobs=-1)] * 16
)


@dataclass(frozen=True)
class Chunk:
    slot: int
    past_length: int
    tokens: list[int]
    drafts: int = 0


class Steps:
    """Each slot owns the pages for `longest` tokens."""

    def __init__(self, path, device, slots, longest, threads=1, state_type=0):
        self.model = LoadedModel(read_model_file(path), device, threads)
        self.info = self.model.native.info()
        each = -(-longest // self.info.page_size) if self.info.page_size else 0
        self.pages = [array("i", range(s * each, (s + 1) * each)) for s in range(slots)]
        options = binding.SsmrtContextOptions(slots, slots * each, state_type, threads)
        self.context = handles.Context(self.model.native, options)
        self.batch = handles.Batch(self.context)

    def prepare(self, chunks):
        """Returns a call that runs the step, and gives the greedy sample of each output row."""
        tokens = [array("i", chunk.tokens) for chunk in chunks]
        structs = [
            binding.SsmrtChunk(
                tokens=ids.buffer_info()[0],
                length=len(ids),
                past_length=chunk.past_length,
                slot=chunk.slot,
                pages=self.pages[chunk.slot].buffer_info()[0],
                page_count=len(self.pages[chunk.slot]),
                output_rows=1 + max(chunk.drafts, 0),
                sampling=ctypes.addressof(_GREEDY),
                drafts=chunk.drafts,
            )
            for chunk, ids in zip(chunks, tokens, strict=True)
        ]
        packed, drafts = list(map(bytes, structs)), sum(chunk.drafts for chunk in chunks)

        def run(tokens=tokens):  # which the chunks point to
            self.batch.submit(packed, ["logits"], drafts)
            return self.batch.wait()["token"]

        return run

    def logits(self, chunks):
        """For each chunk, the logits after its last sure token and after each draft."""
        samples = self.prepare(chunks)()
        rows = np.empty((len(samples), self.info.vocabulary), np.float32)
        self.batch.read("logits", 0, rows)
        assert (samples == rows[:, : self.info.token_count].argmax(1)).all()
        return np.split(rows, np.cumsum([1 + chunk.drafts for chunk in chunks])[:-1])
