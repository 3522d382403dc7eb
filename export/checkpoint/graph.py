"""The packed graph of a language model."""

from collections.abc import Mapping
from functools import partial

import onnx_ir as ir
from torch import Tensor, nn

from ssmrt.custom_ops.onnx import attach_bodies
from ssmrt.export.checkpoint.faults import own_fault
from ssmrt.export.checkpoint.sample import Sample
from ssmrt.export.errors import ExportError
from ssmrt.export.tracing.trace import trace
from ssmrt.models import LanguageModel
from ssmrt.models.prediction_head import PredictionHead
from ssmrt.runtime.format.prediction_head import TOKEN_STATES

_AXIS_NAMES = {
    "input_ids": ("tokens",),
    "offsets": ("sequences + 1",),
    "slots": ("sequences",),
    "past_lengths": ("sequences",),
    "logit_rows": ("rows",),
    "block_table": ("sequences", "table_width"),
    TOKEN_STATES: ("tokens",),
}


def step(model: LanguageModel, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One step in PyTorch, with the graph's names for the inputs and outputs."""
    run = (
        partial(model.step_after, feeds[TOKEN_STATES])
        if isinstance(model, PredictionHead)
        else model.step
    )
    logits, present = run(
        feeds["input_ids"],
        feeds["offsets"],
        feeds["slots"],
        feeds["past_lengths"],
        feeds["logit_rows"],
        feeds.get("block_table"),
        {spec.name: feeds[f"past.{spec.name}"] for spec in model.state_specs()},
    )
    return {"logits": logits} | {f"present.{name}": pool for name, pool in present.items()}


class _Positional(nn.Module):
    def __init__(self, model: LanguageModel, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return list(step(self.model, dict(zip(self.names, inputs, strict=True))).values())


def packed_graph(model: LanguageModel) -> ir.Model:
    """Trace `model.step` with every size free. The graph shares the model's weights."""
    specs = model.state_specs()
    example = Sample.for_tracing(model)
    feeds = example.steps[0] | example.pools()
    axes = _AXIS_NAMES | {f"past.{s.name}": ("pages" if s.paged else "slots",) for s in specs}
    try:
        graph = trace(
            _Positional(model, list(feeds)),
            (list(feeds.values()),),
            input_names=list(feeds),
            output_names=["logits", *(f"present.{spec.name}" for spec in specs)],
            dynamic_shapes=([dict(enumerate(axes[name])) for name in feeds],),
        )
    except ExportError as error:  # whose advice is for a model that the user wrote
        raise own_fault("tracing", error) from error
    attach_bodies(graph)
    return graph
