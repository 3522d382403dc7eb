"""Take the pieces of `chunk` and `split` on a free axis as slices.

torch.onnx writes a sequence of tensors there, which few back ends run and on which onnxscript's
constant folding fails.
"""

import onnx_ir as ir

from ssmrt.export.passes.editing import (
    constant,
    insert,
    insert_constant,
    integers,
    kind,
    operand,
    readers,
    replace,
    source,
)


def slice_free_splits(model: ir.Model) -> None:
    for split in [node for node in model.graph.all_nodes() if kind(node) == "SplitToSequence"]:
        x, size, axis = source(split), operand(split, 1), split.attributes.get_int("axis", 0)
        if size is None or size.shape != () or x.shape is None:
            continue
        if constant(size) is not None and isinstance(x.shape[axis], int):
            continue  # folding makes it one Split
        for piece in readers(split.outputs[0]) or ():
            if kind(piece) == "SequenceAt" and (index := integers(piece.inputs[1])):
                start, end = (
                    insert(piece, "Mul", [insert_constant(piece, [n]), size], shape=[1])
                    for n in (index[0], index[0] + 1)
                )
                bounds = [start, end, insert_constant(piece, [axis])]
                part = insert(piece, "Slice", [x, *bounds], shape=None)
                part.shape = piece.outputs[0].shape
                replace(piece.outputs[0], part)
