"""A bad index, shape or attribute is an error that names it, and leaves the state as it was."""

import re
from functools import partial

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from tests.custom_ops import problems
from tests.custom_ops.backends import EAGER_CPU, EAGER_CUDA, PORTABLE, on, on_each_host
from tests.custom_ops.batches import dense, indices, packed
from tests.custom_ops.calls import FP16, mismatch

BATCH = packed(3, 2)  # with a pool of 4
ssd_scan, selective_scan, mamba3_scan, causal_conv1d, attention = (
    partial(getattr(problems, name), BATCH)
    for name in ("ssd_scan", "selective_scan", "mamba3_scan", "causal_conv1d", "attention")
)
cached_attention = partial(problems.cached_attention, [(5, 3), (0, 2)])  # 5 pages of 4
dense_attention = partial(problems.attention, dense(2, 3))
rms_norm, moe = partial(problems.rms_norm, 3, 8), partial(problems.moe, (3,))
depthwise_conv = partial(problems.depthwise_conv, 4, (5, 5), (3, 3))
embedding = partial(problems.quantized_embedding, (2,))
linear = partial(problems.quantized_linear, (2,))
delta_rule = partial(problems.gated_delta_rule, BATCH)
RECURRENT = (ssd_scan, selective_scan, mamba3_scan, delta_rule, causal_conv1d)
MOST = 2**31 - 1
ones = torch.ones


def table(*rows):
    return {"block_table": indices(*rows)}


BAD_INDICES = [
    *(
        (make, {"offsets": indices(*offsets)}, "offsets must")
        for make in (*RECURRENT, attention, cached_attention)
        for offsets in [(1, 3, 5), (0, 3, 4), (0, 3, 6), (0, -1, 5), (0, MOST, 5)]
    ),
    *(
        (make, {"slots": indices(1, slot)}, f"slot {slot} is outside the pool of 4")
        for make in RECURRENT
        for slot in (-1, 4, MOST)
    ),
    *(
        (embedding, {"ids": indices(0, n)}, f"id {n} is outside the 45 rows")
        for n in (-1, 45, MOST)
    ),
    (cached_attention, {"past_lengths": indices(5, -1)}, "past_lengths must not be negative"),
    (cached_attention, {"past_lengths": indices(MOST, 0)}, "too long"),
    (cached_attention, table([0], [1]), "needs 2 pages"),
    (cached_attention, table([0, 5], [1, 0]), "page 5 is outside the pool of 5"),
    (cached_attention, table([-1, 0], [1, 0]), "page -1 is outside"),
]
BAD_ARGUMENTS = [
    *((make, {"slots": indices(1, 1)}, "slots must be distinct") for make in RECURRENT),
    *((make, {"slots": indices(1)}, "slots must have shape (2)") for make in RECURRENT),
    *((make, {"past_lengths": indices(1, -1)}, "must not be negative") for make in RECURRENT),
    (ssd_scan, {"state": None}, "slots need the pool"),
    (ssd_scan, {"state": ones(4, 4, 5, 8)}, "state must have shape (4, 4, 5, 7)"),
    (ssd_scan, {"B": ones(5, 3, 7)}, "3 groups do not divide 4 heads"),
    (ssd_scan, {"C": ones(4, 2, 7)}, "C must have shape (5, 2, 7)"),
    (ssd_scan, {"D": ones(4, 6)}, "D must have shape (4, 5)"),
    (ssd_scan, {"dt_min": 2.0, "dt_max": 1.0}, "dt_min must not exceed dt_max"),
    (selective_scan, {"dt": ones(5, 9)}, "dt must have shape (5, 10)"),
    (selective_scan, {"B": ones(5, 3, 7)}, "3 groups do not divide 10 channels"),
    (delta_rule, {"q": ones(5, 3, 7)}, "3 key heads do not divide 4 heads"),
    (delta_rule, {"k": ones(5, 2, 8)}, "k must have shape (5, 2, 7)"),
    (delta_rule, {"g": ones(5, 4, 5)}, "g must have shape (5, 4, 7)"),
    (delta_rule, {"g": ones(5, 4, 7)}, "dt_bias must have shape (4, 7)"),
    (delta_rule, {"A": None}, "dt_bias needs A"),
    (delta_rule, {"state": ones(4, 4, 7, 5)}, "state must have shape (4, 4, 5, 7)"),
    (mamba3_scan, {"k_state": None}, "state and k_state must be given together"),
    (mamba3_scan, {"angles": ones(5, 1, 6)}, "6 angles are too many"),
    (mamba3_scan, {"B_bias": ones(4, 2, 10)}, "B_bias must have shape (4, 1, 10)"),
    (causal_conv1d, {"weight": ones(10, 4)}, "weight must have shape (11, 4)"),
    (rms_norm, {"group_size": 3}, "group_size 3 does not divide the width 8"),
    (rms_norm, {"gate": ones(1, 8)}, "gate must have shape (3, 8)"),
    (attention, {"mask_shape": (1, 1, 5, 5)}, "packed input takes no mask or bias"),
    (dense_attention, {"mask_shape": (1, 2, 3, 3)}, "does not broadcast"),
    (dense_attention, {"kv_heads": 3}, "3 key/value heads do not divide 4"),
    (dense_attention, {"head_dim": 257}, "at most 256"),
    (dense_attention, {"window": -1}, "window must be from 0"),
    (cached_attention, {"frequencies": ones(6)}, "6 frequencies are too many"),
    (cached_attention, {"value_pool": ones(4, 2, 4, 10)}, "value_pool must have shape"),
    (cached_attention, table([0, 1], [1, 0]), "page 1 is written, so block_table may list it only"),
    (cached_attention, table([0, 1], [0, 2]), "page 0 is written"),
    (cached_attention, table([1, 1], [0, 2]), "page 1 is written"),
    (moe, {"top_k": 7}, "top_k must be from 1 to 6"),
    (moe, {"groups": 4}, "4 groups do not divide 6 experts"),
    (moe, {"w_in": ones(6, 9, 10)}, "w_in must have shape (6, 14, 10)"),
    (depthwise_conv, {"weight": ones(6, 3, 3)}, "6 filters are not a multiple of 4 channels"),
    (depthwise_conv, {"dilations": (1, 0)}, "dilations must be from 1"),
    (depthwise_conv, {"pads": (0, 0, 0, 0), "weight": ones(4, 6, 1)}, "the filter spans 6"),
    (linear, {"x": ones(2, 97)}, "weight must have shape (2, 4, 1088)"),
    (linear, {"bias": ones(64)}, "bias must have shape (45)"),
    (mamba3_scan, {"decay": "fast"}, "decay must be one of heavy_tail, softplus, none"),
    (causal_conv1d, {"activation": "a\n" * 100}, "but is '" + "a?" * 20 + "'"),
    (causal_conv1d, {"activation": "relu"}, "activation must be one of none, silu"),
]


def each_of(faults):
    names = [f"{make.func.__name__}-{'-'.join(changes)}" for make, changes, _ in faults]
    return pytest.mark.parametrize(("make", "changes", "message"), faults, ids=names)


@on_each_host
@each_of(BAD_INDICES + BAD_ARGUMENTS)
def test_the_kernels_refuse(backend, make, changes, message):
    call = make(**changes)
    with backend.bound(call, in_place=True) as (launch, _, outputs):
        with pytest.raises((ValueError, RuntimeError), match=re.escape(message)) as refusal:
            launch()
        assert f"{call.op.op_type}: " in str(refusal.value)
    for name in outputs.keys() & call.inputs.keys():
        assert not mismatch(name, outputs[name].result(name), call.inputs[name], 0)


@on(PORTABLE)
@each_of(BAD_INDICES)
def test_the_bodies_refuse_bad_indices(backend, make, changes, message):
    rule = (
        "offsets must rise"
        if "offsets" in changes
        else "must not be negative|must be rows|indice|index"
    )
    with pytest.raises((RuntimeError, Fail, InvalidArgument), match=rule):
        backend.run(make(**changes))


@on(EAGER_CPU, EAGER_CUDA)
@each_of(
    [
        (ssd_scan, {"B": ones(5, 2, 7, dtype=FP16)}, "B must be fp32, but is fp16"),
        (ssd_scan, {"A": ones(4, dtype=FP16)}, "A must be fp32, but is fp16"),
        (rms_norm, {"residual": ones(3, 8, dtype=FP16)}, "residual must be fp32"),
    ]
)
def test_the_kernels_refuse_other_types(backend, make, changes, message):
    with pytest.raises(ValueError, match=message):
        backend.run(make(**changes))
