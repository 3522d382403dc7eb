import pytest
import torch

from ssmrt.export import export
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, assert_agrees, op_counts

pscan = pytest.importorskip("mambapy.pscan")


def test_each_call_is_one_node_at_any_length_and_for_decays_of_either_sign(path):
    def forward(_, x):
        return pscan.pscan(x.relu().tanh(), x) + pscan.PScan.apply(x.tanh(), x)

    module, own = Lambda(forward), pscan.PScan.forward
    export(module, torch.randn(2, 5, 3, 4), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert op_counts(path)["Scan"] == 2
    assert pscan.PScan.forward is own
    assert_agrees(path, module, torch.randn(3, 37, 3, 4))
