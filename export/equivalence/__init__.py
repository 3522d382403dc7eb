"""Replacing a model's function with ours, once the two have been seen to compute the same."""

from ssmrt.export.equivalence.substitute import Substitute, Verdict
from ssmrt.export.equivalence.trials import TimeAxes

__all__ = ["Substitute", "TimeAxes", "Verdict"]
