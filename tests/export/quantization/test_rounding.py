import pytest
import torch

from benchmarks.quantization import round_to_nearest
from ssmrt.custom_ops.core.quant_layout import unpack
from ssmrt.export import ExportError
from ssmrt.export.quantization import round_matrix


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rounded(matrix, bits, moments=None):
    return unpack(round_matrix(matrix, bits, moments))[: len(matrix), : matrix.shape[1]]


def test_8_bits_are_within_half_a_step_for_sizes_that_are_not_whole_tiles():
    matrix = torch.randn(45, 70)
    assert (rounded(matrix, 8) - matrix).abs().max() <= 0.51 * matrix.abs().max() / 127


def test_searched_scales_beat_the_largest_weights():
    matrix = torch.randn(64, 256)
    assert (rounded(matrix, 4) - matrix).norm() < 0.97 * (round_to_nearest(matrix) - matrix).norm()


def test_moments_cut_the_error_of_the_products_on_fresh_inputs():
    matrix, mixing = torch.randn(64, 200), torch.randn(200, 200) * torch.logspace(0, -2, 200)
    seen, fresh = (torch.randn(2000, 200) @ mixing.T for _ in range(2))
    blind, informed = (fresh @ (rounded(matrix, 4, m) - matrix).T for m in (None, seen.T @ seen))
    assert informed.norm() < 0.6 * blind.norm()


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_dead_inputs_and_huge_inputs_stay_finite(bits):
    matrix, x = torch.randn(32, 96), torch.randn(10, 96)
    matrix[:, :32], x[:, 30:90], x[:, 5] = 0, 0, 1e6
    result = rounded(matrix, bits, x.T @ x)
    assert not result[:, :32].any()
    assert (result - matrix).norm() < 0.2 * matrix.norm()


def test_a_stack_is_its_matrices():
    stack = torch.randn(3, 64, 32)
    assert torch.equal(round_matrix(stack, 4)[1], round_matrix(stack[1], 4))


def test_a_weight_beyond_the_scales_range_is_refused():
    with pytest.raises(ExportError, match="too large"):
        round_matrix(torch.full((32, 32), 1e7), 4)
