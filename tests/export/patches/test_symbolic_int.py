import math
from math import sqrt

import numpy as np
import pytest
import torch
from torch import nn

from ssmrt.export import ExportError, export
from tests.export.agreement import Lambda, assert_agrees


class Windows(nn.Module):
    def forward(self, x):
        assert isinstance(3, int) and int("4") == 4
        assert int in (int, float) and issubclass(bool, int)
        x = x + (int is int) + 2 * (type(len(x)) is int) + 4 * isinstance(len(x), int)
        windows = x.reshape(-1, 4).cumsum(-1)
        batch = int(windows.shape[0] / (x.shape[1] / 4))
        return windows.view(batch, -1)


class IntAsType(nn.Module):
    def forward(self, x):
        return x + torch.ones(8, dtype=int)


class Tokens(nn.Module):
    @torch.no_grad()  # a decorator hides the method's globals
    def forward(self, x):
        count, sides = x.shape[2:].numel(), x.size()[2:]
        tokens = x.reshape(len(x), len([1, 2]), count).cumsum(-1)
        return tokens.reshape(x.shape[:2] + sides) / sides.numel()


class Looped(nn.Module):
    def forward(self, x):
        total = x.new_zeros(len(x))
        for row in range(x.shape[0]):
            total = total + x[row].sum()
        return total


def test_sizes_counted_with_len_and_numel_stay_free(path):
    export(Tokens(), torch.randn(2, 2, 3, 4), path, dynamic_shapes=[{0: "b", 2: "h", 3: "w"}])
    assert_agrees(path, Tokens(), torch.randn(3, 2, 7, 5), devices=["portable"])
    assert "len" not in globals()


def test_len_is_not_blamed_for_a_size_that_a_later_line_fixes(path):
    with pytest.raises(ExportError, match="for row in range"):
        export(Looped(), torch.randn(2, 4), path, dynamic_shapes=[{0: "batch"}])


def test_a_batch_recovered_with_int_stays_free(path):
    export(Windows(), torch.randn(1, 8), path, dynamic_shapes=[{0: "batch"}])
    assert_agrees(path, Windows(), torch.randn(5, 8), devices=["portable"])
    assert "int" not in globals()


def test_a_model_that_needs_the_real_int_gets_it(path):
    export(IntAsType(), torch.randn(1, 8), path, dynamic_shapes=[{0: "batch"}])
    assert_agrees(path, IntAsType(), torch.randn(5, 8), devices=["portable"])


def roots(x):
    length = x.shape[1]
    sides = (int(math.sqrt(length)), int(length**0.5), math.isqrt(length), round(np.sqrt(length)))
    return {
        **{f"square {i}": x.reshape(-1, side, side).mT.flatten(1) for i, side in enumerate(sides)},
        "scaled": x / sqrt(length),
    }


def test_a_root_of_a_length_leaves_it_free(path):
    module = Lambda(lambda _, x: roots(x))  # a function that it only holds is the model's too
    report = export(module, torch.randn(2, 16), path, dynamic_shapes=[{0: "batch", 1: "length"}])
    assert "length=64" in " ".join(report.checked)
    assert_agrees(path, module, torch.randn(1, 49), torch.randn(3, 64), torch.randn(1, 999**2))
