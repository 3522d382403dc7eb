"""Forward and backward of one 130m layer's scan on a GPU. The peers need mamba-ssm and mambapy."""

import statistics
import timeit
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.gpu_calls import widened
from benchmarks.gpu_scan_peers import _mamba_ssm
from benchmarks.gpu_scans import BF16, HEAD_DIM, scan_flops, ssd_arguments
from benchmarks.gpu_timing import randn, run_benchmarks, seconds
from ssmrt import custom_ops

BATCH, LENGTH, HEADS = 8, 4096, 24
TOLERANCES = {torch.float32: 1e-4, BF16: 1e-2}


class Step:
    """Both passes of `function` through autograd. A call returns every input's gradient."""

    def __init__(self, function, arguments, upstream):
        self.function, self.upstream = function, upstream
        self.leaves = {name: x.detach().requires_grad_() for name, x in arguments.items()}

    def forward(self):
        return self.function(**self.leaves)

    @torch.enable_grad()
    def __call__(self):
        return torch.autograd.grad(self.forward(), list(self.leaves.values()), self.upstream)

    def error(self, expected):
        """That of the worst gradient."""
        errors = [(a - b).norm() / b.norm() for a, b in zip(self(), expected, strict=True)]
        return float(torch.stack(errors).max())

    def eager_seconds(self):
        """Without a graph, so that Python's costs count wherever the GPU has to wait for it."""

        def ten_calls():
            for _ in range(10):
                self()
            torch.cuda.synchronize()

        return statistics.median(timeit.repeat(ten_calls, number=1, repeat=5)) / 10

    def peak_bytes(self):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self()
        return torch.cuda.max_memory_allocated() - before

    def describe(self, expected):
        """The time of both passes, and a line on this contender."""
        error, peak = self.error(expected), self.peak_bytes()
        eager, both, forward = self.eager_seconds(), seconds(self), seconds(self.forward)
        times = f"{1e6 * both:.0f} us (forward {1e6 * forward:.0f}, eager {1e6 * eager:.0f})"
        return both, f"{times}, peak {peak / 1e6:.0f} MB, error {error:.1e}"


def report(card, title, op, arguments, peers, *, flops=0, exponentials=0):
    def function(**given):
        return op(**given)[0]

    upstream = torch.randn_like(arguments["x"])
    expected = Step(function, widened(arguments), upstream.double())()  # in plain PyTorch
    ours = Step(function, arguments, upstream)
    if not (error := ours.error(expected)) < TOLERANCES[upstream.dtype]:
        raise SystemExit(f"{title} is wrong: relative error {error:.1e}")
    # Each pass reads the inputs. One writes y, and the other reads its gradient and writes theirs.
    nbytes = 3 * sum(x.nbytes for x in arguments.values()) + 2 * upstream.nbytes
    floor = max(
        nbytes / card.bytes_per_second,
        flops / card.flops,
        exponentials / card.exponentials_per_second,
    )
    our_time, line = ours.describe(expected)
    print(f"{title}: {line}; floor {1e6 * floor:.0f}", flush=True)
    for name, peer in peers.items() if card.with_peers else ():
        time, line = Step(peer, arguments, upstream).describe(expected)
        print(f"  {name}: {line}; {time / our_time:.2f}x", flush=True)


def mamba_ssm_scan(chunk_size, **arguments):
    scan = _mamba_ssm("ssd_combined").mamba_chunk_scan_combined
    return scan(**arguments, chunk_size=chunk_size, dt_softplus=True)


def mambapy_scan(x, dt, A, B, C, D, z, dt_bias):
    from mambapy.mamba import MambaBlock

    delta = F.softplus(dt + dt_bias)
    return MambaBlock.selective_scan(None, x, delta, A, B[:, :, 0], C[:, :, 0], D) * F.silu(z)


def report_ssd(card, batch, length, dtype, peers, gated=False):
    arguments = ssd_arguments((batch, length), HEADS, dtype) | {"D": randn(HEADS)}
    if gated:
        arguments["z"] = torch.randn_like(arguments["x"])
    title = f"SSD{', gated' * gated}, {dtype}, batch {batch}, {length} tokens"
    flops = 3 * scan_flops(batch, length, HEADS)
    report(card, title, custom_ops.ssd_scan, arguments, peers, flops=flops)


def ssd_scan(card):
    peers = {f"mamba_ssm, chunks of {size}": partial(mamba_ssm_scan, size) for size in (128, 256)}
    report_ssd(card, BATCH, LENGTH, BF16, peers)


def ssd_variants(card):
    report_ssd(card, BATCH, LENGTH, BF16, {}, gated=True)
    report_ssd(card, 1, LENGTH, BF16, {})
    report_ssd(card, BATCH, LENGTH, torch.float32, {})


def selective_scan(card):
    channels, d_state = HEADS * HEAD_DIM, 16
    for batch, dtype in [(BATCH, BF16), (1, BF16), (1, torch.float32)]:
        arguments = {
            **{name: randn(batch, LENGTH, channels, dtype=dtype) for name in ("x", "dt", "z")},
            **{name: randn(batch, LENGTH, 1, d_state, dtype=dtype) for name in "BC"},
            "A": -1 - 15 * torch.rand(channels, d_state, device="cuda"),
            "D": randn(channels),
            "dt_bias": randn(channels) - 4,
        }
        report(
            card,
            f"Selective scan, {dtype}, batch {batch}, {LENGTH} tokens",
            custom_ops.selective_scan,
            arguments,
            {"mambapy": mambapy_scan} if dtype == torch.float32 else {},
            exponentials=2 * d_state * arguments["x"].numel(),
        )


if __name__ == "__main__":
    run_benchmarks(__doc__, [ssd_scan, ssd_variants, selective_scan])
