import pytest
import torch
from torch import nn

from ssmrt.export import export
from tests.export.agreement import BATCH_AND_LENGTH, assert_agrees, op_counts


@pytest.mark.parametrize("bidirectional", [False, True])
def test_the_directions_are_joined_without_size_arithmetic(path, bidirectional):
    module = nn.GRU(3, 4, 2, batch_first=True, bidirectional=bidirectional)
    export(module, torch.randn(2, 5, 3), path, dynamic_shapes=[BATCH_AND_LENGTH], verify=False)
    assert op_counts(path)["Mul"] == 0
    assert_agrees(path, module, torch.randn(3, 1, 3), torch.randn(1, 7, 3), devices=["portable"])
