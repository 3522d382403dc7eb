"""Deciding, from the check's results, which of the provisional size rules the file needs."""

from collections.abc import Sequence
from dataclasses import replace

import sympy
from torch import nn

from ssmrt.export.errors import ExportError
from ssmrt.export.module.building import Built
from ssmrt.export.module.capturing import module_guards
from ssmrt.export.sizes.derivation import as_rule, guards_on
from ssmrt.export.sizes.dimensions import Sizes
from ssmrt.export.sizes.rules import Rule, SizeRules
from ssmrt.export.tracing.guards import Origin
from ssmrt.export.verification.cases import Case
from ssmrt.export.verification.edges import can_afford


def rules_against(rules: SizeRules, wrong: Sizes, right: Sequence[Case]) -> list[Rule]:
    """Rules that keep out the sizes `wrong`; none if tracing assumed nothing about them."""
    in_example = rules.broken(rules.provisional, {})
    broken = [rule for rule in rules.broken(rules.provisional, wrong) if rule not in in_example]
    others = [case.sizes for case in right if case.sizes != wrong]
    guilty = [rule for rule in broken if not any(rules.broken([rule], s) for s in others)]
    if guilty or not broken:
        return guilty[:1]
    return [replace(broken[0], formula=sympy.Or(*(rule.formula for rule in broken)))]


def settle(module: nn.Module, built: Built, rules: SizeRules, right: Sequence[Case]) -> SizeRules:
    """Enforce each provisional rule, unless the file was seen to be right without it.

    The other side of a branch in the model may branch again. So it is traced too, and what it
    assumes becomes a rule for that side alone.
    """
    known = {guard.formula for guard in guards_on(built.guards, rules.axes)}
    for rule in rules.provisional:
        seen = (c for c in right if rules.broken([rule], c.sizes) and rules.allows(c.sizes))
        case = min(seen, key=lambda case: len(case.sizes), default=None)
        if case is None:
            # PyTorch's choice of a backend for a huge input is no reason to refuse that input.
            witness = rules.witness(rule)
            if witness and (rule.is_branch or can_afford(built, right[0].call, witness)):
                rules = rules.enforcing([rule])
        if case is None or not rule.is_branch:
            continue
        free = [axis for axis in rules.axes if axis.dimension.name not in rule.names]
        try:
            guards = guards_on(module_guards(module, case.call, free), free) if free else []
            further = [
                as_rule(g) for g in guards if g.origin is Origin.MODEL and g.formula not in known
            ]
        except ExportError:
            further = [replace(rule, formula=sympy.false)]
        rules = rules.enforcing(
            replace(each, formula=sympy.Or(rule.formula, each.formula)) for each in further
        )
    return rules


def without_a_check(rules: SizeRules) -> SizeRules:
    """Every branch is enforced, as far as the example itself allows."""
    in_example = rules.broken(rules.provisional, {})
    return rules.enforcing(r for r in rules.provisional if r.is_branch and r not in in_example)
