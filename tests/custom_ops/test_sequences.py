"""What holds for every op with a recurrent state, however its sequences are laid out."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch

from tests.custom_ops import problems
from tests.custom_ops.backends import check, on_each_implementation
from tests.custom_ops.batches import dense, indices, packed
from tests.custom_ops.calls import FP32, TOLERANCES, assert_close

MAKERS = {
    "ssd_scan": partial(problems.ssd_scan, heads=2, head_dim=64, d_state=128, groups=1),
    "ssd_scan_odd": problems.ssd_scan,
    "selective_scan": partial(problems.selective_scan, channels=40, d_state=16, groups=1),
    "mamba3_scan": partial(problems.mamba3_scan, heads=2, head_dim=32, d_state=64, pairs=16),
    "mamba3_scan_mimo": partial(problems.mamba3_scan, rank=2),
    "gated_delta_rule": problems.gated_delta_rule,
    "causal_conv1d": partial(problems.causal_conv1d, channels=40),
}
for_each_op = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS.keys())


def piece(call, begin, end):
    """The call on some of its packed tokens, as one sequence."""
    tokens = {name: x[begin:end] for name, x in call.inputs.items() if name in call.op.row_axes}
    return call.replace(**tokens, offsets=indices(0, end - begin))


@on_each_implementation
@pytest.mark.parametrize(
    "batch",
    [
        packed(0, 3, 0, 0, 1, 0),
        packed(0, 0),
        packed(),
        dense(2, 0),
        packed(*[1] * 20, 100, *[1] * 20),
        packed(5, 19, 1, state="fresh rows"),
        packed(5, 19, 0, state="none"),
    ],
    ids=["some_empty", "all_empty", "none", "no_length", "one_long", "no_slots", "no_state"],
)
@for_each_op
def test_any_layout_matches_the_reference(backend, batch, make):
    check(backend, make(batch), [FP32])


@on_each_implementation
@pytest.mark.parametrize("cuts", [(7,), tuple(range(1, 20)), (64, 65, 65, 68)], ids=len)
@for_each_op
def test_splitting_a_sequence_changes_nothing(backend, cuts, make):
    length = cuts[-1] + 13
    whole = make(packed(length))
    states, outputs = {}, []
    for begin, end in pairwise([0, *cuts, length]):
        states = backend.run(piece(whole, begin, end).replace(**states), in_place=True)
        outputs.append(states.pop("y"))
    for name, got in (states | {"y": torch.cat(outputs)}).items():
        assert_close(got, whole.expected[name], name=name)


@on_each_implementation
@for_each_op
def test_packing_a_sequence_with_others_changes_nothing(backend, make):
    together = make(packed(5, 2, 19, 70, 1))
    results = backend.run(together)
    for b, (begin, end) in enumerate(pairwise(together.inputs["offsets"].tolist())):
        own = {name: together.inputs[name][b, None] for name in ("slots", "past_lengths")}
        alone = backend.run(piece(together, begin, end).replace(**own))
        assert_close(results["y"][begin:end], alone.pop("y"))
        for name, pool in alone.items():
            assert_close(results[name][own["slots"]], pool[own["slots"]], name=name)


@on_each_implementation
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@for_each_op
def test_nan_stays_in_its_sequence(backend, poison, make):
    clean = make(packed(5, 1, 3, 0, 70))
    slot, spoilt = int(clean.inputs["slots"][2]), {}
    for name, x in clean.inputs.items():
        if name in clean.op.row_axes:
            spoilt[name] = x.index_fill(0, torch.arange(6, 9), poison)
        elif name in clean.output_names:
            spoilt[name] = x.index_fill(0, torch.tensor(slot), poison)
    for dtype in backend.dtypes[:2]:
        for name, got in backend.run(clean.replace(**spoilt).to(dtype), in_place=True).items():
            others = sorted(set(range(len(got))) - ({6, 7, 8} if name == "y" else {slot}))
            expected = clean.to(dtype).expected[name]
            assert_close(got[others], expected[others], TOLERANCES[dtype], name)
