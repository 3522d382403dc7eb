import torch
from torch import nn

from ssmrt.export import export
from tests.export.agreement import assert_agrees


class Windows(nn.Module):
    def forward(self, x):
        assert isinstance(3, int) and int("4") == 4
        windows = x.reshape(-1, 4).softmax(-1)
        batch = int(windows.shape[0] / (x.shape[1] / 4))
        return windows.view(batch, -1)


class IntAsType(nn.Module):
    def forward(self, x):
        return x + torch.ones(8, dtype=int)


def test_a_batch_recovered_with_int_stays_free(path):
    export(Windows(), torch.randn(1, 8), path, dynamic_shapes=[{0: "batch"}])
    assert_agrees(path, Windows(), torch.randn(5, 8), devices=["portable"])
    assert "int" not in globals()


def test_a_model_that_needs_the_real_int_gets_it(path):
    export(IntAsType(), torch.randn(1, 8), path, dynamic_shapes=[{0: "batch"}])
    assert_agrees(path, IntAsType(), torch.randn(5, 8), devices=["portable"])
