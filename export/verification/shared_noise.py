"""Making a copy of a graph read its noise from the table that PyTorch reads during the check."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ssmrt.export.passes.editing import insert, insert_constant, replace, source
from ssmrt.export.tracing.patches.sampling import TABLE_SIZE, noise_table, table_start

_INT64 = ir.DataType.INT64


def samples(model: ir.Model) -> bool:
    return any(table_start(node) is not None for node in model.graph.all_nodes())


def share_noise(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if (start := table_start(node)) is not None:
            _read_table(node, start)
    NameFixPass()(model)


def _read_table(draw: ir.Node, start: int) -> None:
    def integers(op: str, *inputs: ir.Value | int) -> ir.Value:
        given = [insert_constant(draw, np.array(x)) if isinstance(x, int) else x for x in inputs]
        return insert(draw, op, given, shape=None, dtype=_INT64)

    places = integers("Range", start, integers("Add", integers("Size", source(draw)), start), 1)
    table = insert_constant(draw, noise_table(draw.op_type == "RandomNormalLike").numpy())
    flat = insert(draw, "Gather", [table, integers("Mod", places, TABLE_SIZE)], shape=None)
    shape = integers("Shape", source(draw))
    replace(draw.outputs[0], insert(draw, "Reshape", [flat, shape], {"allowzero": 1}, shape=None))
