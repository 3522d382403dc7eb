import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ssmrt.custom_ops.core.activations import ACTIVATIONS
from tests.custom_ops.backends import check, on_each_implementation, on_every_backend
from tests.custom_ops.batches import (
    cases,
    lengths,
    sizes,
    some_examples,
)
from tests.custom_ops.calls import assert_close
from tests.custom_ops.problems import moe

NEMOTRON = {"scoring": "sigmoid", "normalize": True, "scale": 2.5, "activation": "relu2"}


def crowded():
    """Every token picks expert 4, and the experts that nobody picks are NaN."""
    call = moe((300,), 64, 32, 8)
    logits = call.inputs["router_logits"] + torch.tensor([0, 0, -50, 0, 9, -50, 0, 0])
    unused = torch.tensor([2, 5])
    spoilt = {name: call.inputs[name].index_fill(0, unused, math.nan) for name in ("w_in", "w_out")}
    return call.replace(router_logits=logits, **spoilt)


@on_every_backend
@cases(
    odd_sizes=lambda: moe((2, 19)),
    ones=lambda: moe((), 1, 1, 1, top_k=1),
    no_tokens=lambda: moe((0,)),
    every_expert=lambda: moe((9,), top_k=6, activation="gelu"),
    jamba=lambda: moe((70,), 128, 256, 16),
    granite=lambda: moe((130,), 192, 64, 64, top_k=6, normalize=True),
    granite_decode=lambda: moe((1,), 1536, 128, 8, top_k=6, normalize=True),
    few_tokens=lambda: moe((5,), 256, 128, 8),
    nemotron_h=lambda: moe(
        (40,), 64, 48, 32, gated=False, biased=True, top_k=4, groups=4, top_groups=2, **NEMOTRON
    ),
    groups_of_one=lambda: moe((9,), groups=6, top_groups=3, biased=True),
    ties=lambda: moe((5,), router_logits=torch.zeros(5, 6), groups=3, top_groups=2, top_k=3),
    crowded=crowded,
    many_experts=lambda: moe((20,), 8, 4, 1024, top_k=40, normalize=True),
)
def test_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape(backend, data):
    draw = data.draw
    groups, per_group = draw(st.integers(1, 3)), draw(st.integers(1, 7))
    top_groups = draw(st.integers(1, groups))
    call = moe(
        (draw(lengths),),
        width=draw(sizes(32, 64, 128, most=70)),
        hidden=draw(sizes(32, 64, most=70)),
        experts=groups * per_group,
        gated=draw(st.booleans()),
        biased=draw(st.booleans()),
        top_k=draw(st.integers(1, top_groups * per_group)),
        scoring=draw(st.sampled_from(["softmax", "sigmoid"])),
        normalize=draw(st.booleans()),
        groups=groups,
        top_groups=top_groups,
        activation=draw(st.sampled_from(list(ACTIVATIONS))),
    )
    check(backend, call, [draw(st.sampled_from(backend.dtypes))])


@on_each_implementation
@pytest.mark.parametrize("groups", [1, 2])
def test_nan_stays_in_its_token(backend, groups):
    clean = moe((9,), 64, 32, groups=groups)
    names, others = ("x", "router_logits"), [0, 1, 2, 3, 5, 6, 7, 8]
    spoilt = {name: clean.inputs[name].index_fill(0, torch.tensor(4), math.nan) for name in names}
    assert_close(backend.run(clean.replace(**spoilt))["y"][others], clean.expected["y"][others])


def test_the_reference_weighs_each_tokens_best_gated_experts():
    call = moe((7,), normalize=True)
    x, logits, w_in, w_out = (u.double() for u in call.inputs.values())
    for t in range(7):
        best = logits[t].topk(2)
        gate, up = (w_in[best.indices] @ x[t]).chunk(2, -1)
        results = (w_out[best.indices] @ (F.silu(gate) * up)[..., None])[..., 0]
        assert_close(call.expected["y"][t], best.values.softmax(0) @ results, 1e-12)


def test_the_reference_ranks_by_biased_scores_within_the_best_groups():
    call = moe((7,), experts=12, gated=False, biased=True, groups=4, top_groups=2, **NEMOTRON)
    x, logits, w_in, w_out, bias = (u.double() for u in call.inputs.values())
    for t in range(7):
        ranks = (logits[t].sigmoid() + bias).tolist()
        groups = sorted(range(4), key=lambda g: sum(sorted(ranks[3 * g : 3 * g + 3])[1:]))[2:]
        chosen = sorted((e for e in range(12) if e // 3 in groups), key=ranks.__getitem__)[-2:]
        weights = logits[t, chosen].sigmoid()
        results = torch.stack([w_out[e] @ (w_in[e] @ x[t]).relu() ** 2 for e in chosen])
        assert_close(call.expected["y"][t], 2.5 * weights / weights.sum() @ results, 1e-12)
