"""Checked calls of the CUDA ops that have no recurrent state: attention, experts and weights."""

import itertools

import torch

from benchmarks.gpu_timing import Kernel


def widened(arguments):
    return {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in arguments.items()
    }


class Checked(Kernel):
    """A call whose float64 result is `expected`. Its pools are updated in place."""

    def __init__(self, op, expected, **arguments):
        self.op, self.arguments, self.expected = op, arguments, expected
        self.pools = [arguments[name] for name in op.inputs if name.endswith("pool")]
        dtype = arguments[op.inputs[0]].dtype
        y = torch.full(expected.shape, torch.nan, dtype=dtype, device="cuda")
        self.outputs = [y, *self.pools]
        self.check()

    @property
    def nbytes(self):
        """Pools are read, but hardly written."""
        return super().nbytes - sum(pool.nbytes for pool in self.pools)


def copies(tensor):
    """Endless copies of `tensor`, too many for the L2 cache, as the layers of a model are."""
    return itertools.cycle([tensor.clone() for _ in range(2**28 // tensor.nbytes + 1)])


class Uncached(Checked):
    """A call that finds its weights in memory rather than in the cache."""

    def __init__(self, op, expected, weights, **arguments):
        self._copies = {name: copies(arguments[name]) for name in weights}
        super().__init__(op, expected, **arguments)

    def __call__(self):
        self.arguments |= {name: next(source) for name, source in self._copies.items()}
        return super().__call__()
