"""Move the softplus, the bias of dt and the gate into the Mamba-1 scan beside them."""

import numpy as np
import onnx_ir as ir

from ssmrt.export.passes.activations import silu_input, softplus_input
from ssmrt.export.passes.editing import (
    OUR,
    constant,
    discard,
    insert_constant,
    made_by,
    named_input,
    nodes_of,
    only_reader,
    replace,
    set_attributes,
    set_input,
    source,
)
from ssmrt.export.passes.sizes import same_shape


def fuse_into_scans(model: ir.Model) -> None:
    for scan in nodes_of(model, OUR + "SelectiveScan", OUR + "DirectionalScan"):
        if scan.op_type == "SelectiveScan" or not named_input(scan, "dt_weight"):
            _fuse_softplus(scan)
            _fuse_bias(scan)
        _fuse_gate(scan)
    model.graph.sort()  # a gate may have been computed after its scan


def _fuse_softplus(scan: ir.Node) -> None:
    dt = source(scan, 1)
    is_plain = not scan.attributes.get_int("dt_softplus", 1) and not named_input(scan, "dt_bias")
    if is_plain and (raw := softplus_input(dt)):
        set_input(scan, "dt", raw)
        set_attributes(scan, dt_softplus=1)
        discard(dt)


def _fuse_bias(scan: ir.Node) -> None:
    dt, earlier = source(scan, 1), named_input(scan, "dt_bias")
    total = np.zeros((), np.float32) if earlier is None else constant(earlier)
    add = made_by(dt, "Add")
    if add is None or total is None or dt.shape is None:
        return
    for index in range(2):
        raw, bias = source(add, index), constant(add.inputs[1 - index])
        if bias is not None and bias.ndim and bias.size == bias.shape[-1] == dt.shape[-1]:
            if same_shape(raw, dt):
                set_input(scan, "dt", raw)
                summed = bias.astype(np.float32).reshape(-1) + total
                set_input(scan, "dt_bias", insert_constant(scan, summed))
                discard(dt)
            return


def _fuse_gate(scan: ir.Node) -> None:
    y = scan.outputs[0]
    product = only_reader(y, "Mul")
    # A gate computed from the final state could not be an input of the scan.
    if product is None or named_input(scan, "z") or any(s.uses() for s in scan.outputs[1:]):
        return
    for factor in product.inputs:
        z = silu_input(factor)
        if z is not None and same_shape(z, y):
            set_input(scan, "z", z)
            replace(product.outputs[0], y)
            return
