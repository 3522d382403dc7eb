"""Random graphs against onnxruntime's own kernels."""

import numpy as np
import pytest

from ssmrt.runtime import InputError
from ssmrt.runtime.ort.errors import ORT_ERRORS
from tests.runtime.provider.modules.nets import Net, assert_same, check, open_module, stock
from tests.runtime.provider.modules.recipes import RECIPES, pick, random_graph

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


def resized(net):
    """The inputs with one size changed wherever it occurs, or one of them with another rank."""
    old = pick(net, *(size for array in net.feeds.values() for size in array.shape))
    new, odd_one = pick(net, 0, 1, 2, old + 1, 2 * old), pick(net, None, None, None, *net.feeds)
    feeds = {}
    for name, array in net.feeds.items():
        shape = [new if size == old else size for size in array.shape]
        if name == odd_one:
            shape = pick(net, shape[1:], shape[:1], [*shape, 1], [1, *shape], [])
        feeds[name] = np.resize(array, shape)
    return feeds


def check_other_sizes(seeds, path, device):
    agreed = 0
    for seed in seeds:
        net = Net(seed)
        net.save(path, *random_graph(net, 1 + seed % 4), has_ranks=False)
        with open_module(path, device) as session:
            for feeds in [resized(net) for _ in range(4)]:
                try:
                    outputs = session.run(feeds)
                except InputError:
                    continue
                if any(array.size == 0 for array in feeds.values()):
                    continue  # some of onnxruntime's own kernels crash on those
                try:
                    expected = stock(path, feeds)
                except ORT_ERRORS:
                    continue  # it refuses some of what the standard allows
                assert_same(outputs, expected)
                agreed += 1
    return agreed


def test_other_sizes_give_onnxruntimes_results_or_an_input_error(device, tmp_path):
    assert check_other_sizes(range(40), tmp_path / "g.onnx", device) > 40


@pytest.mark.slow
def test_many_more_graphs(device, tmp_path):
    check_seeds(range(100, 2000), tmp_path / "g.onnx", device)
