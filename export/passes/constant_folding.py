"""Fold constants and tidy the graph, leaving large weights where they are."""

import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes import common
from onnxscript.rewriter import RewritePass
from onnxscript.rewriter.rules import common as rules

from ssmrt.export.passes.editing import constant, kind
from ssmrt.export.passes.einsum_lowering import lower_einsums
from ssmrt.export.passes.integer_ops import respell_integer_ops
from ssmrt.export.passes.inverse_fft import mirror_spectra
from ssmrt.export.passes.sequence_splits import slice_free_splits

# Enough for A = -exp(A_log) in the widest Mamba-1 layer, 8192 x 16, and far below a projection.
_LARGEST_FOLDED = 1 << 18

# Those of onnxscript's default rules that keep every result. The others do not:
# - x + c and x * c go whenever c is close to 0 or 1, so log(x + 1e-9) loses its epsilon;
# - reshapes around a MatMul go if the outer shapes fit, whatever they did in between;
# - two clamps become one even if their ranges do not meet, and their new constants share names;
# - a ScatterND to every row becomes its updates, even if it adds them;
# - two slices become an equal Split, which cuts an odd size in another place.
_RULES = (
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.materialize_reshape_shape_rule,
    rules.cast_cast_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.reshape_reshape_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
    rules.no_op_dynamic_scatter_nd_rule,
    rules.normalize_pad_format_conv_rule,
    rules.fuse_pad_into_conv_rule,
    rules.fuse_batchnorm_into_conv_rule,
    rules.fuse_batchnorm_into_conv_transpose_rule,
    rules.fuse_batchnorm_into_gemm_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_conv_transpose_rule,
    rules.remove_optional_bias_from_gemm_rule,
)
# The operand that changes nothing, and the positions in which it does so.
_NEUTRAL = {"Add": (0, (0, 1)), "Sub": (0, (1,)), "Mul": (1, (0, 1)), "Div": (1, (1,))}


def fold_constants(model: ir.Model) -> None:
    """This inlines functions, so it must come before `attach_bodies`."""
    common.InlinePass()(model)
    slice_free_splits(model)
    respell_integer_ops(model)
    mirror_spectra(model)
    lower_einsums(model)
    common.NameFixPass()(model)
    for _ in range(2):
        folding = onnxscript.optimizer.fold_constants_ir(
            model, onnx_shape_inference=True, input_size_limit=_LARGEST_FOLDED, should_fold=_is_view
        )
        changes = [folding.modified, _skip_neutral(model), RewritePass(_RULES)(model).modified]
        common.RemoveUnusedNodesPass()(model)
        if not any(changes):
            break
    ir.passes.Sequential(
        common.RemoveUnusedFunctionsPass(),  # type: ignore[no-untyped-call]
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
        common.IdentityEliminationPass(),  # those of the last round, which would hide patterns
    )(model)


def _is_view(node: ir.Node) -> bool | None:
    """Reshaping a weight copies nothing, whatever its size. None leaves it to the size."""
    weight = node.inputs[0] if node.op_type in ("Reshape", "Squeeze", "Unsqueeze") else None
    return True if weight is not None and len(weight.uses()) == 1 else None


def _skip_neutral(model: ir.Model) -> bool:
    """Turn x + 0, x - 0, x * 1 and x / 1 into Identity nodes. Returns whether there were any."""
    found = False
    for node in model.graph.all_nodes():
        neutral, positions = _NEUTRAL.get(kind(node), (0, ()))
        for position in positions:
            value = node.inputs[position]
            if value is not None and value.shape == () and constant(value) == neutral:
                node.replace_input_with(0, node.inputs[1 - position])
                node.resize_inputs(1)
                node.op_type, found = "Identity", True
                break
    return found
