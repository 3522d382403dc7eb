import pytest
import sympy
from torch.utils._sympy.functions import FloorDiv, Mod

from ssmrt.export.sizes.exhaustion import follows_from
from ssmrt.export.sizes.rules import Rule

N = sympy.Symbol("n", integer=True, nonnegative=True)
HALVES_AGREE = sympy.Eq(FloorDiv(N + 1, 2), FloorDiv(N, 2))


@pytest.mark.parametrize(
    ("claim", "divisor", "follows"),
    [
        (HALVES_AGREE, 2, True),
        (HALVES_AGREE, 3, False),
        (FloorDiv(N, 4) < 30, 2, False),  # only from 120 on
        (sympy.Ne(N * N, 10**6), 2, False),
    ],
)
def test_only_what_holds_at_every_size_follows(claim, divisor, follows):
    assert follows_from(Rule(claim, ""), [Rule(sympy.Eq(Mod(N, divisor), 0), "")]) is follows
