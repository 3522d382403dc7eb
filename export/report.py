"""What an export tells its caller."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import onnx_ir as ir

from ssmrt.custom_ops import DOMAIN


@dataclass(frozen=True)
class Report:
    """An exported model. `print` it for a summary."""

    path: Path
    size: int
    """In bytes, with the side file."""
    node_count: int
    ops: Mapping[str, int]
    """How many nodes of each `ai.ssmrt` op the file has."""
    error: float | None
    """The largest relative L2 difference from PyTorch, or None if the file was not checked."""
    checked: tuple[str, ...]
    """The inputs on which it was compared."""
    notes: tuple[str, ...]
    seconds: float
    inputs: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    """The shape of each input, with names for the free sizes."""
    outputs: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    divergence: float | None = None
    """How far quantising moved the outputs: the mean KL divergence in nats for a language model,
    and the relative L2 difference for a module."""
    conditions: tuple[str, ...] = ()
    """What the sizes of a module's inputs must satisfy. The file refuses any others."""
    independent_rows: bool = False
    """Whether a module's graph keeps the rows of a batch apart, so that a server may batch it."""
    latency: int | None = None
    """For a stream: the most steps of input that must follow a step before its outputs come."""

    @classmethod
    def of(cls, model: ir.Model, path: str | os.PathLike[str], size: int) -> Self:
        """The report on a saved model that is yet to be checked."""
        graph = model.graph
        ops = Counter(node.op_type for node in graph.all_nodes() if node.domain == DOMAIN)
        inputs, outputs = _shapes(graph.inputs), _shapes(graph.outputs)
        return cls(Path(path), size, len(graph), dict(ops), None, (), (), 0, inputs, outputs)

    def __str__(self) -> str:
        ops = ", ".join(f"{count} {op}" for op, count in self.ops.items()) or "standard ops only"
        size = f"{self.size / 1e6:.1f} MB" if self.size >= 1e5 else f"{self.size / 1e3:.1f} kB"
        verdict = "not checked against PyTorch"
        if self.error is not None:
            verdict = f"error {self.error:.1e} against PyTorch on {'; '.join(self.checked)}"
        return "\n".join(
            [
                f"{self.path}: {size}, {self.node_count} nodes ({ops}), {self.seconds:.1f} s",
                *(
                    [f"{_signature(self.inputs)} -> {_signature(self.outputs)}"]
                    if self.outputs
                    else []
                ),
                *(f"needs {condition}" for condition in self.conditions),
                *([] if self.latency is None else [_latency(self.latency)]),
                verdict,
                *(f"note: {note}" for note in self.notes),
            ]
        )


def _latency(steps: int) -> str:
    advice = "; flush the stream at its end" if steps else ""
    return f"latency {steps} step{'' if steps == 1 else 's'} of the input{advice}"


def _signature(shapes: Mapping[str, tuple[int | str, ...]]) -> str:
    states = [name for name in shapes if name.startswith(("past.", "present."))]
    parts = [
        f"{n} ({', '.join(map(str, shape))})" for n, shape in shapes.items() if n not in states
    ]
    return ", ".join(parts + ([f"{len(states)} states"] if states else []))


def _shapes(values: Sequence[ir.Value]) -> dict[str, tuple[int | str, ...]]:
    return {
        value.name or "": tuple(
            n if isinstance(n, int) else n.value or "?" for n in value.shape or ()
        )
        for value in values
    }
