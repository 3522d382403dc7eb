"""Random stacks, in pieces of random lengths, against PyTorch on the whole signal."""

import random

import numpy as np
import pytest
import torch

from ssmrt.custom_ops import references_only
from ssmrt.export import export
from ssmrt.runtime import Session
from tests.export.streaming.stacks import WIDTH, random_stack

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 80))]


@pytest.mark.parametrize("seed", SEEDS)
def test_pieces_and_a_flush_give_the_whole(path, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    module, names = random_stack(draw, depth=draw.randint(2, 6))
    shapes = [{0: "batch", 2: "time"}]
    report = export(
        module, torch.randn(2, WIDTH, 96), path, dynamic_shapes=shapes, stream=True, verify=False
    )
    stream = Session(path, "cpu", threads=1).stream()
    with torch.no_grad():  # 216 is a multiple of every stack's stride
        short, long = (module(torch.zeros(1, WIDTH, n)).shape[2] for n in (216, 432))
    rate = (long - short) / 216
    for longest in (1, 5, 60):
        x = torch.randn(draw.randint(2, 3), WIDTH, draw.randint(70, 110))
        with torch.no_grad(), references_only():
            whole = module(x).numpy()
        outputs, fed = [], 0
        while fed < x.shape[2]:
            piece = x[..., fed : fed + draw.randint(1, longest)]
            outputs.append(stream.run({"input": piece.numpy()})["output"])
            fed += piece.shape[2]
        assert sum(y.shape[2] for y in outputs) >= (fed - report.latency) * rate - 1e-6, names
        outputs.append(stream.flush()["output"])
        np.testing.assert_allclose(
            np.concatenate(outputs, 2), whole, 1e-4, 1e-4, err_msg=str(names)
        )
