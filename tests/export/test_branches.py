"""Branches on sizes that leave no condition in the file."""

import itertools

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ssmrt.export import export
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, assert_agrees, op_counts
from tests.export.test_conditions import accepted


def drop_an_odd_token(x):
    if x.shape[1] % 2:
        x = x[:, :-1]
    return x[:, 0::2] + x[:, 1::2]


def test_both_sides_of_a_parity_are_kept_and_share_their_weights(path, mamba_ssm):
    def forward(self, x):
        return self.head(self.mamba(drop_an_odd_token(x)))

    module = Lambda(forward, mamba=mamba_ssm.Mamba(8), head=nn.Linear(8, 4096))
    report = export(module, torch.randn(2, 12, 8), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert op_counts(path)["If"] == 1 and report.ops["SelectiveScan"] == 2
    assert report.independent_rows and not any("%" in text for text in report.conditions)
    assert sum(4096 in weight.dims for weight in onnx.load(path).graph.initializer) == 2
    assert_agrees(path, module, *(torch.randn(3, length, 8) for length in (2, 3, 20, 33)))


@pytest.mark.slow
def test_a_file_with_both_sides_is_quantised(path):
    module = Lambda(lambda self, x: self.head(drop_an_odd_token(x)), head=nn.Linear(64, 64))
    free = [{1: "length"}]
    report = export(module, torch.randn(2, 12, 64), path, dynamic_shapes=free, quantize="int8")
    assert report.ops == {"QuantizedLinear": 2}
    assert_agrees(path, module, torch.randn(2, 7, 64), torch.randn(2, 8, 64), tolerance=0.05)


def merge_patches(x):
    _, height, width = x.shape
    if width % 2 != 0 or height % 2 != 0:
        x = F.pad(x, (0, width % 2, 0, height % 2))
    return x[:, 0::2, 0::2] - x[:, 1::2, 1::2]


def test_padding_by_the_remainder_needs_one_graph_for_every_size(path):
    module = Lambda(lambda _, x: merge_patches(merge_patches(x)))
    report = export(module, torch.randn(1, 16, 16), path, dynamic_shapes=[{1: "h", 2: "w"}])
    assert "If" not in op_counts(path), report
    shapes = [(1, *size) for size in itertools.product(range(5, 10), repeat=2)]
    assert accepted(path, module, shapes) == shapes


@pytest.mark.parametrize("length", [11, 12])
def test_a_side_that_also_computes_does_not_serve_the_other(path, length):
    def forward(_, x):
        if x.shape[1] % 2:
            x = F.pad(x, (0, x.shape[1] % 2)).clamp(max=1e9)
        return x[:, 0::2] - x[:, 1::2]

    module = Lambda(forward)
    export(module, torch.randn(1, length), path, dynamic_shapes=[{1: "length"}])
    assert_agrees(path, module, 1e10 * torch.randn(1, 20), 1e10 * torch.randn(1, 21))


@pytest.mark.slow
def test_a_side_that_pytorch_rejects_stays_refused(path):
    def forward(_, x):
        assert x.shape[1] % 2 == 0
        x = drop_an_odd_token(drop_an_odd_token(drop_an_odd_token(x)))
        return x.cumsum(1)

    module = Lambda(forward)
    export(module, torch.randn(2, 16, 3), path, dynamic_shapes=[{1: "length"}])
    taken = accepted(path, module, [(2, length, 3) for length in range(8, 40)])
    assert [shape[1] for shape in taken] == list(range(8, 40, 2))


def test_a_threshold_between_two_names_of_one_op_is_no_condition(path):
    def forward(_, x):
        kernel = (lambda x: x.cumsum(1)) if x.shape[1] <= 20 else (lambda x: torch.cumsum(x, 1))
        return kernel(x) * (2 if x.shape[1] > 20 and x.shape[1] > 30 else 1)

    module = Lambda(forward)
    export(module, torch.randn(1, 12, 3), path, dynamic_shapes=[BATCH_AND_LENGTH])
    taken = accepted(path, module, [(2, length, 3) for length in range(1, 40)])
    assert [shape[1] for shape in taken] == list(range(1, 31))
