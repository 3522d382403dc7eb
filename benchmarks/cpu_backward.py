"""Forward and backward of one 130m layer's scan on the CPU: time against peers, and memory.

python -m benchmarks.cpu_backward
"""

import argparse
from itertools import accumulate

import torch
import torch.nn.functional as F
from mambapy.mamba import MambaBlock
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

from benchmarks.cpu_timing import best_seconds, require_close
from benchmarks.shapes import dt_bias
from ssmrt.custom_ops import mamba3_scan, selective_scan, ssd_scan
from ssmrt.custom_ops.ops.mamba3_scan import chunked as chunked_mamba3
from ssmrt.custom_ops.ops.ssd_scan import chunked

HEADS, HEAD_DIM, D_STATE = 24, 64, 128


def ssd_inputs(length):
    return {
        "x": torch.randn(1, length, HEADS, HEAD_DIM),
        "dt": torch.randn(1, length, HEADS),
        "A": -torch.empty(HEADS).uniform_(1, 16),
        "B": torch.randn(1, length, 1, D_STATE),
        "C": torch.randn(1, length, 1, D_STATE),
        "D": torch.ones(HEADS),
        "dt_bias": dt_bias(HEADS),
    }


def mamba3_inputs(length):
    return {
        **{name: torch.randn(1, length, HEADS, HEAD_DIM) for name in ("x", "z")},
        **{name: torch.randn(1, length, HEADS) for name in ("dt", "A", "trap")},
        **{name: torch.randn(1, length, 1, 1, D_STATE) for name in ("B", "C")},
        **{name: torch.ones(HEADS, 1, D_STATE) for name in ("B_bias", "C_bias")},
        "angles": torch.randn(1, length, 1, D_STATE // 4),
        "D": torch.ones(HEADS),
        "dt_bias": dt_bias(HEADS),
    }


def selective_inputs(length):
    channels = HEADS * HEAD_DIM
    return {
        "x": torch.randn(1, length, channels),
        "dt": torch.randn(1, length, channels) + dt_bias(channels),
        "A": -torch.arange(1.0, 17).repeat(channels, 1),
        "B": torch.randn(1, length, 1, 16),
        "C": torch.randn(1, length, 1, 16),
        "D": torch.ones(channels),
    }


def training_step(function, inputs):
    """A function that runs forward and backward, and returns the gradients."""
    leaves = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    upstream = inputs["x"].detach().flip(1)
    return lambda: torch.autograd.grad(function(**leaves), list(leaves.values()), upstream)


def ours_ssd(**inputs):
    return ssd_scan(**inputs)[0]


def ours_mamba3(**inputs):
    return mamba3_scan(**inputs)[0]


def whole_chunked(**inputs):
    start = torch.zeros(1, HEADS, HEAD_DIM, D_STATE)
    return chunked(**inputs, z=None, state=start, dt_softplus=True, dt_min=0, dt_max=torch.inf)[0]


def whole_chunked_mamba3(**inputs):
    arguments = mamba3_scan.__signature__.bind(**inputs)
    arguments.apply_defaults()
    starts = {
        "angle_state": torch.zeros(1, HEADS, D_STATE // 4),
        "state": torch.zeros(1, HEADS, HEAD_DIM, D_STATE),
        "k_state": torch.zeros(1, 1, HEADS, D_STATE),
        "x_state": torch.zeros(1, HEADS, HEAD_DIM),
    }
    return chunked_mamba3(**arguments.arguments | starts)[0]


def transformers_ssd(chunk_size):
    return lambda x, **rest: mamba2_chunk_scan(x, **rest, chunk_size=chunk_size, dt_softplus=True)


def mambapy_scan(x, dt, A, B, C, D):
    return MambaBlock.selective_scan(None, x, F.softplus(dt), A, B[:, :, 0], C[:, :, 0], D)


def compare_time(title, inputs, ours, peers):
    steps = {name: training_step(f, inputs) for name, f in ({"ours": ours} | peers).items()}
    for name in peers:
        for actual, expected in zip(steps["ours"](), steps[name](), strict=True):
            require_close(actual, expected)
    best = best_seconds(steps)
    times = ", ".join(f"{name} {1e3 * seconds:.0f}" for name, seconds in best.items())
    print(f"{title}: {times} ms; {min(best[name] for name in peers) / best['ours']:.1f}x")


def peak_bytes(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def saved_bytes(function, inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(**inputs)
    return sum(tensor.nbytes for tensor in saved)


def compare_memory(title, inputs, function, chunked_form):
    ours, plain = (peak_bytes(training_step(f, inputs)) for f in (function, chunked_form))
    share = saved_bytes(function, inputs) / sum(tensor.nbytes for tensor in inputs.values())
    print(
        f"{title} at 4096: saves {share:.2f}x its inputs; peak {ours / 1e6:.0f} MB, against "
        f"{plain / 1e6:.0f} MB for autograd through the chunked form; {plain / ours:.1f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=512, help="for the timings")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    length = options.length
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    peers = {f"transformers, chunks of {size}": transformers_ssd(size) for size in (64, 256)}
    compare_time("SSD", ssd_inputs(length), ours_ssd, peers)
    compare_time(
        "Selective scan",
        selective_inputs(length),
        lambda **inputs: selective_scan(**inputs)[0],
        {"mambapy": mambapy_scan},
    )
    compare_time(
        "Mamba-3 SISO", mamba3_inputs(length), ours_mamba3, {"autograd": whole_chunked_mamba3}
    )
    compare_memory("SSD", ssd_inputs(4096), ours_ssd, whole_chunked)
    compare_memory("Mamba-3 SISO", mamba3_inputs(4096), ours_mamba3, whole_chunked_mamba3)


if __name__ == "__main__":
    main()
