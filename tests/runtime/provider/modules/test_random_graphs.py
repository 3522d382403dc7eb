"""Random graphs against onnxruntime's own kernels."""

import numpy as np
import pytest

from tests.runtime.provider.modules.nets import Net, check
from tests.runtime.provider.modules.recipes import RECIPES, random_graph

MOSTLY_BLOCKS = RECIPES + RECIPES[-1:] * 50


def check_seeds(seeds, path, device, dtype=np.float32, tolerance=1e-4, **options):
    for seed in seeds:
        net = Net(seed, dtype)
        outputs = random_graph(net, 2 + seed % 9, RECIPES if seed % 2 else MOSTLY_BLOCKS)
        try:
            compiled = check(net, outputs, path, device, tolerance, **options)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        assert not compiled.left, seed


def test_a_random_graph_is_one_region_with_onnxruntimes_results(device, tmp_path):
    first = 1000 * len(device) + ord(device[-1])  # other graphs on each device
    check_seeds(range(first, first + 100), tmp_path / "g.onnx", device)


def test_the_results_do_not_depend_on_fusion(device, tmp_path):
    check_seeds(range(30), tmp_path / "g.onnx", device, without="all")


def test_fp16_graphs_are_right_within_their_rounding(device, tmp_path):
    check_seeds(range(30), tmp_path / "g.onnx", device, np.float16, 2e-2)


@pytest.mark.slow
def test_many_more_graphs(device, tmp_path):
    check_seeds(range(100, 2000), tmp_path / "g.onnx", device)
