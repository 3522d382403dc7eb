"""Making a stream's states inputs and outputs of its graph, each with the batch first."""

from collections.abc import Sequence

import onnx_ir as ir

from ssmrt.custom_ops.onnx.builder.tensor import INT64, Size, Tensor, constant
from ssmrt.export.errors import ExportError
from ssmrt.export.passes.editing import shape_of
from ssmrt.export.passes.sizes import ratio
from ssmrt.export.sizes.dimensions import Axis
from ssmrt.export.streaming.editor import new_input, tensor, typed
from ssmrt.export.tracing.source_lines import at, node_line


class States:
    """The batch is the first axis of the first input. If that is time, it is the next free axis."""

    def __init__(self, graph: ir.Graph, time: Sequence[Axis]) -> None:
        self._graph, first = graph, graph.inputs[0]
        taken = {axis.index for axis in time if axis.input == 0}
        others = [(axis, n) for axis, n in enumerate(shape_of(first)) if axis not in taken]
        free = [(axis, n) for axis, n in others if not isinstance(n, int)]
        axis, self.batch = next(iter(free if 0 in taken else others), (0, 1))
        self._rows: Size = (
            self.batch if isinstance(self.batch, int) else tensor(first).measure(axis)
        )

    def counter(self, name: str) -> Tensor:
        """The past of one int64 for each row. Its `present` must follow."""
        return new_input(self._graph, f"past.{name}", INT64, [self.batch, 1])

    def present(self, x: Tensor) -> None:
        """For the past that was added last."""
        past = self._graph.inputs[-1]
        if x.value.is_graph_output() or x.value.is_graph_input():
            x = Tensor(ir.node("Identity", [x.value]).outputs[0], x.dtype, x.shape)
            self._graph.append(x.value.producer())  # type: ignore[arg-type]
        x.value.name = (past.name or "").replace("past.", "present.", 1)
        self._graph.outputs.append(typed(x, shape_of(past)).value)

    def add(self, name: str, past: ir.Value, present: Tensor) -> None:
        """`past` has any layout, and is neither an input nor made by a node."""
        shape = list(shape_of(past))
        counts = (ratio(size, self.batch) for size in shape)
        axis, per_row = next(((i, n) for i, n in enumerate(counts) if n), (None, None))
        if axis == 0 and per_row == 1:
            past.replace_all_uses_with(
                new_input(self._graph, f"past.{name}", present.dtype, shape).value
            )
            self.present(present)
            return
        sizes = [size for i, size in enumerate(shape) if i != axis and isinstance(size, int)]
        if len(sizes) < len(shape) - (axis is not None):
            reader = next(iter(past.consumers()))
            raise ExportError(
                f"the state of the layer{at(node_line(reader))} has the shape {past.shape}, which "
                "is not a fixed size for each item of the batch; leave only the batch and time in "
                "dynamic_shapes"
            )
        if axis is None or per_row is None:  # it is the same for every row
            given = new_input(self._graph, f"past.{name}", present.dtype, [self.batch, *sizes])
            past.replace_all_uses_with(typed(given.take(constant(0, INT64)), shape).value)
            self.present(present.expand(self._rows, *sizes))
            return

        # A model may keep several rows for each item, one for each frequency say. They get an axis.
        row = sizes if per_row == 1 else [per_row, *sizes]
        given = new_input(self._graph, f"past.{name}", present.dtype, [self.batch, *row])
        if all(size == 1 for size in sizes[:axis]):
            given = given.reshape(*sizes[:axis], -1, *sizes[axis:])
        else:
            order = [axis, *(i for i in range(len(shape)) if i != axis)]
            given = given.reshape(-1, *sizes).permute(*map(order.index, range(len(shape))))
            present = present.permute(*order)
        past.replace_all_uses_with(typed(given, shape).value)
        self.present(present.reshape(-1, *row))
