"""Which of a graph's weights can be quantised, and which rows of them must be left alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ssmrt.custom_ops import DOMAIN, OPS
from ssmrt.custom_ops.core.quant_layout import TILE
from ssmrt.export.passes.editing import (
    KERNEL_TYPES,
    OUR,
    constant,
    integers,
    kind,
    named_input,
    operand,
    shape_of,
    source,
)

PRODUCTS = ("Gemm", "MatMul")
EXPERTS = OUR + "MoE"
_PASSED_THROUGH = ("Add", "Cast", "Identity", "Reshape", "Softplus", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class Matrix:
    """A weight that nothing reads but products, lookups of rows, and experts."""

    value: ir.Value
    transposed: bool
    """Whether it is stored as (inputs, outputs)."""
    rows: int
    """Its first `rows` outputs are to be quantised."""
    users: tuple[ir.Node, ...]

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def inputs(self) -> list[str]:
        """The graph's values that it multiplies."""
        nodes = (n for n in self.users if kind(n) != "Gather" and operand(n, 3) is not self.value)
        return [source(node).name or "" for node in nodes]

    def read(self) -> Tensor:
        """(outputs, inputs), after any axis of experts."""
        assert self.value.const_value is not None
        array = self.value.const_value.numpy()
        is_bf16 = array.dtype == ml_dtypes.bfloat16
        tensor = torch.from_numpy(np.array(array.view(np.int16) if is_bf16 else array))
        tensor = tensor.view(torch.bfloat16) if is_bf16 else tensor
        return tensor.T if self.transposed else tensor


def find_matrices(model: ir.Model) -> list[Matrix]:
    first_sensitive: dict[ir.Node, int] = {}
    for node in model.graph.all_nodes():
        for name in OPS[node.op_type].sensitive_inputs if node.domain == DOMAIN else ():
            for product, row in _origin(named_input(node, name), 0):
                first_sensitive[product] = min(row, first_sensitive.get(product, row))
    found = (_matrix(value, first_sensitive) for value in model.graph.initializers.values())
    matrices = [matrix for matrix in found if matrix is not None]
    values = {matrix.value for matrix in matrices}
    return [  # one node takes both matrices of its experts, or neither
        matrix
        for matrix in matrices
        if all(kind(n) != EXPERTS or values.issuperset(n.inputs[2:4]) for n in matrix.users)
    ]


def _origin(value: ir.Value | None, row: int) -> Iterator[tuple[ir.Node, int]]:
    """The product that `value` is taken from, and the first of its outputs that it holds."""
    node = None if value is None else value.producer()
    if node is None:
        return
    if kind(node) in PRODUCTS:
        yield node, row
    elif kind(node) in _PASSED_THROUGH:
        yield from _origin(source(node), row)
    elif kind(node) == "Split" and value is not None and (sizes := split_sizes(node)):
        yield from _origin(source(node), row + sum(sizes[: value.index()]))
    elif kind(node) == "Slice" and (starts := integers(operand(node, 1))):
        yield from _origin(source(node), row + max(starts[-1], 0))


def split_sizes(node: ir.Node) -> list[int] | None:
    """The widths of the parts, if `node` splits the last axis."""
    shapes = [value.shape for value in node.outputs]
    if kind(node) != "Split" or any(shape is None for shape in shapes):
        return None
    axis, rank = node.attributes.get_int("axis", 0), len(shape_of(node.outputs[0]))
    sizes = [size for value in node.outputs if isinstance(size := shape_of(value)[-1], int)]
    return sizes if axis in (-1, rank - 1) and len(sizes) == len(shapes) else None


def _matrix(value: ir.Value, first_sensitive: dict[ir.Node, int]) -> Matrix | None:
    if value.const_value is None or value.const_value.dtype not in KERNEL_TYPES:
        return None
    shape = value.const_value.shape.numpy()
    uses = dict(_uses(value, len(shape)))
    if value.is_graph_input() or len(set(uses.values())) != 1:
        return None
    (transposed,) = set(uses.values())
    if transposed is None:
        return None
    outputs, inputs = shape[::-1] if transposed else shape[-2:]
    rows = min(first_sensitive.get(node, outputs) for node in uses)
    if min(rows, inputs) < TILE or (rows < outputs and len(uses) > 1):
        return None
    if len(shape) == 3 and (outputs % TILE or inputs % TILE):
        return None
    return Matrix(value, transposed, rows, tuple(uses))


def _uses(value: ir.Value, rank: int) -> Iterator[tuple[ir.Node, bool | None]]:
    """Each reader, and whether it takes `value` as (inputs, outputs); None if it is of no use."""
    for node in value.consumers():
        places = [index for index, given in enumerate(node.inputs) if given is value]
        if value.is_graph_output() or node.outputs[0].shape is None:
            yield node, None
        elif kind(node) == "Transpose" and rank == 2 and node.attributes.get_ints("perm") != [0, 1]:
            yield from ((n, None if t is None else not t) for n, t in _uses(node.outputs[0], rank))
        elif (kind(node) == EXPERTS and places in ([2], [3])) or (
            rank == 2 and _is_lookup(node) and places == [0] and value.is_initializer()
        ):
            yield node, False
        elif rank == 2 and _is_linear(node) and places == [1]:
            yield node, not node.attributes.get_int("transB", 0)
        else:
            yield node, None


def _is_lookup(node: ir.Node) -> bool:
    if kind(node) != "Gather":
        return False
    return node.attributes.get_int("axis", 0) == 0 and constant(operand(node, 1)) is None


def _is_linear(node: ir.Node) -> bool:
    if kind(node) not in PRODUCTS or source(node).shape is None:
        return False
    factors = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    if node.attributes.get_int("transA", 0) or any(factor != 1 for factor in factors):
        return False
    if operand(node, 2) is None:
        return True
    bias = constant(operand(node, 2))
    return bias is not None and bias.shape == shape_of(node.outputs[0])[-1:]
