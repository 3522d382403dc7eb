import pytest
import torch

from ssmrt.export import export
from tests.export.agreement import BATCH_AND_LENGTH, assert_agrees, op_counts

mamba = pytest.importorskip("mambapy.mamba")
vim = pytest.importorskip("mambapy.vim")


def test_a_block_that_loops_over_time_is_one_convolution_and_one_scan(path):
    block = mamba.MambaBlock(mamba.MambaConfig(16, 1, pscan=False, inner_layernorms=True))
    report = export(block, torch.randn(2, 8, 16), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert report.ops == {"CausalConv1d": 1, "RMSNorm": 3, "SelectiveScan": 1}
    assert not {"Transpose", "Softplus", "Sigmoid"} & op_counts(path).keys()
    assert_agrees(path, block, torch.randn(3, 37, 16))


def test_a_bidirectional_block_on_the_parallel_scan_has_no_flips(path):
    block = vim.VMambaBlock(vim.MambaConfig(16, 1))
    report = export(block, torch.randn(2, 8, 16), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert report.ops == {"DirectionalConv1d": 1, "DirectionalScan": 1}
    assert "Transpose" not in op_counts(path) and op_counts(path)["Slice"] == 3  # B, C and dt
    assert_agrees(path, block, torch.randn(3, 37, 16))
