"""Replace our nodes by their bodies, for tools that know only the standard ops."""

import onnx_ir as ir
from onnx_ir.passes import common

from ssmrt.custom_ops import DOMAIN
from ssmrt.custom_ops.onnx import attach_bodies


def inline_bodies(model: ir.Model) -> None:
    """No function and no mention of our domain is left."""
    attach_bodies(model, standard_only=True)
    common.InlinePass()(model)
    model.functions.clear()  # those that nothing called
    ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.NameFixPass())(model)
    model.opset_imports.pop(DOMAIN, None)
