"""What only the CUDA scans, conv and norm can get wrong: segments, grids, and the sm_80 paths."""

import math
import os
import subprocess
import sys

import pytest
import torch

from tests.custom_ops import backends
from tests.custom_ops.backends import EAGER_CUDA, check, on
from tests.custom_ops.batches import cases, dense, packed
from tests.custom_ops.calls import BF16, FP32
from tests.custom_ops.problems import (
    causal_conv1d,
    directional_conv1d,
    directional_scan,
    mamba3_scan,
    rms_norm,
    selective_scan,
    ssd_scan,
)


@pytest.fixture
def aligned_views(monkeypatch):
    """In-place runs get strided inputs that the vectorised kernels accept."""

    def spread(tensor, row_axes):
        tokens, row = tensor.shape[:-row_axes], math.prod(tensor.shape[-row_axes:])
        view = tensor.new_full((*tokens, row + 16), math.nan)[..., 8 : row + 8]
        return view.view(tensor.shape).copy_(tensor)

    monkeypatch.setattr(backends, "_spread", spread)


@on(EAGER_CUDA)
@cases(
    ssd_segments=lambda: ssd_scan(packed(1, 700, 0, 64, 333, 2), 2, 72, 128, 1),
    ssd_dense_segments=lambda: ssd_scan(dense(2, 641), 2, 32, 64, 2),
    ssd_wide_segments=lambda: ssd_scan(packed(600, 1), 1, 64, 256, 1),
    ssd_wide_ungated_segments=lambda: ssd_scan(packed(1300, 70, 0, 17), 4, 72, 200, 2, z=None),
    ssd_wide_after_empty=lambda: ssd_scan(packed(450, *[0] * 9, 70, 2), 1, 8, 136, 1),
    ssd_wide_skip_by_channel=lambda: ssd_scan(dense(2, 130), 2, 64, 256, 1, D_per_channel=True),
    ssd_many_sequences=lambda: ssd_scan(packed(*[0, 0, 2, 1, 0] * 8, 600, 0, 3), 1, 16, 16, 1),
    ssd_unequal_segments=lambda: ssd_scan(packed(1601, 130, 900), 1, 64, 128, 1),
    ssd_segments_after_empty=lambda: ssd_scan(packed(450, *[0] * 200, 70, 2, 66), 1, 8, 8, 1),
    ssd_ungated_segments=lambda: ssd_scan(packed(2100, 50, 1, 16), 2, 72, 128, 1, z=None),
    ssd_skip_by_channel=lambda: ssd_scan(dense(1, 130), 2, 72, 24, 2, D_per_channel=True),
    siso_after_empty=lambda: mamba3_scan(packed(70, 0, 0, 2, 3, 0, 0), 2, 40, 72, 2, 1, 13),
    siso_normed=lambda: mamba3_scan(dense(2, 321), 2, 64, 64, 1, 1, 16, normed=True),
    mimo_padded_rank=lambda: mamba3_scan(packed(96, 0, 0, 0, 3), 4, 24, 128, 2, 3, 9),
    siso_segments=lambda: mamba3_scan(packed(600, 1, 250, 0), 2, 64, 128, 1, 1, 32),
    siso_all_rotated=lambda: mamba3_scan(dense(1, 400), 1, 32, 128, 1, 1, 64, angles_per_head=True),
    mimo_segments=lambda: mamba3_scan(packed(170, 1, 33), 2, 64, 128, 1, 4, 32, normed=True),
    mimo_rank_3=lambda: mamba3_scan(packed(101, 2), 2, 24, 32, 2, 3, 16),
    mimo_rank_2=lambda: mamba3_scan(dense(2, 200), 1, 64, 64, 1, 2, 8),
    siso_steps=lambda: mamba3_scan(packed(1, 0, 1, 1, 0), 2, 64, 128, 1, 1, 32),
    mimo_steps=lambda: mamba3_scan(packed(1, 1, 0, 1), 4, 37, 20, 2, 3, 7, normed=True),
    beyond_shared_memory=lambda: mamba3_scan(packed(3, 1), 1, 5, 1300, 1, 16, 3),
    selective=lambda: selective_scan(packed(1, 50, 0, 17), 96, 16, 2, reverse=True),
    selective_segments=lambda: selective_scan(packed(700, 0, 1, 130, 2), 40, 16, 1),
    selective_unaligned_state=lambda: selective_scan(packed(1, 300, 33), 48, 6, 2),
    selective_steps=lambda: selective_scan(packed(1, 0, 1, 1), 72, 40, 1),
    selective_grouped_steps=lambda: selective_scan(packed(1, 1), 64, 8, 2),
    single_state_segments=lambda: selective_scan(packed(1, 2500, 0, 40), 80, 1, 2, reverse=True),
    directional_segments=lambda: directional_scan((2, 21, 19), 40, 16, 40, (1, 6, 3)),
    directional_single_state=lambda: directional_scan((1, 45, 47), 16, 1, 64),
    directional_conv=lambda: directional_conv1d((2, 9, 5), 24, 3, (0, 7)),
    ssd_reverse_segments=lambda: ssd_scan(packed(1, 700, 0, 33), 2, 72, 128, 1, reverse=True),
    conv=lambda: causal_conv1d(packed(1, 40, 0, 2, 3, 4, 19), 136),
    conv_of_two_taps=lambda: causal_conv1d(packed(14, 1, 0, 19), 8, 2),
    norm=lambda: rms_norm(5, 1536, group_size=768),
)
def test_vectorised_kernels_update_in_place_from_strided_inputs(backend, call, aligned_views):
    check(backend, call)


@on(EAGER_CUDA)
@cases(
    segments=lambda: ssd_scan(packed(1, 700, 0, 64, 333, 2), 2, 72, 128, 1),
    wide_segments=lambda: ssd_scan(packed(600, 1), 1, 64, 256, 1),
    steps=lambda: ssd_scan(packed(1, 0, 1, 1), 4, 64, 128, 2),
    odd_sizes=lambda: ssd_scan(packed(70, 1, 0), 3, 37, 150, 1),
    beyond_shared_memory=lambda: ssd_scan(packed(5, 1), 1, 40, 2000, 1),
)
def test_every_ssd_kernel_takes_a_bf16_state(backend, call, aligned_views):
    check(backend, call.replace(state=call.inputs["state"].to(BF16)))


@pytest.mark.cuda
def test_a_bf16_state_is_rounded_only_at_the_end_of_a_call():
    """It decays by a thousandth in 32 tokens, which a rounding in between would undo."""
    call = ssd_scan(dense(1, 3200), 1, 8, 8, 1)
    slow = {name: torch.zeros_like(call.inputs[name]) for name in ("x", "dt")} | {
        "A": torch.full((1,), -3e-5),
        "dt_bias": torch.ones(1),
        "state": torch.ones(1, 1, 8, 8, dtype=BF16),
    }
    check(EAGER_CUDA, call.replace(**slow), [FP32])


@on(EAGER_CUDA)
@cases(
    ssd_steps=lambda: ssd_scan(dense(66000, 1), 1, 8, 8, 1),
    ssd_pairs=lambda: ssd_scan(dense(66000, 2), 1, 8, 8, 1),
    ssd_heads=lambda: ssd_scan(dense(1, 2), 66000, 8, 8, 1),
    mamba3=lambda: mamba3_scan(dense(66000, 2), 1, 8, 16, 1, 1, 8),
    selective_rows=lambda: selective_scan(dense(66000, 2), 2, 2, 1),
    selective_channels=lambda: selective_scan(dense(1, 2), 66000, 2, 1),
    conv_rows=lambda: causal_conv1d(dense(66000, 5), 4),
    conv_channels=lambda: causal_conv1d(dense(1, 5), 66000),
    norm_rows=lambda: rms_norm(66000, 4),
    norm_channels=lambda: rms_norm(2, 66000),
)
def test_more_than_65535_rows_or_channels(backend, call):
    check(backend, call, [FP32, BF16])


@pytest.mark.cuda
def test_the_sm_80_paths_are_right_on_this_gpu():
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-k", "segments"]
    subprocess.run(command, env=os.environ | {"SSMRT_CUDA_ARCH": "80"}, check=True)
