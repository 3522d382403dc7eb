"""The CUDA scans against Triton kernels and the floor.

The peers need mamba-ssm, fla-core, and the folder of vLLM's unpacked wheel on PYTHONPATH.
"""

import math
from functools import partial
from itertools import product

import torch

from benchmarks import gpu_scan_peers as peers
from benchmarks.gpu_timing import Kernel, randn, run_benchmarks, seconds
from benchmarks.rings import DEFERRED, TOKENS, RingStep
from ssmrt import custom_ops

BF16 = torch.bfloat16
HEAD_DIM, D_STATE = 64, 128
SHAPES = [(1, 2048, 24), (1, 2048, 80), (8, 4096, 80), (1, 32768, 80)]  # batch, length, heads


def ssd_arguments(tokens, heads, dtype=BF16):
    return {
        "x": randn(*tokens, heads, HEAD_DIM, dtype=dtype),
        "dt": randn(*tokens, heads, dtype=dtype),
        "A": -1 - 15 * torch.rand(heads, device="cuda"),
        "B": randn(*tokens, 1, D_STATE, dtype=dtype),
        "C": randn(*tokens, 1, D_STATE, dtype=dtype),
        "D": torch.zeros(heads, device="cuda"),  # as costly as any other, and fla-core has none
        "dt_bias": randn(heads) - 4,
    }


def mamba3_arguments(tokens, heads, rank, gated=True):
    arguments = ssd_arguments(tokens, heads) | {
        "A": randn(*tokens, heads, dtype=BF16),
        "trap": randn(*tokens, heads, dtype=BF16),
        "angles": randn(*tokens, 1, D_STATE // 4, dtype=BF16),
        "B": randn(*tokens, rank, 1, D_STATE, dtype=BF16),
        "C": randn(*tokens, rank, 1, D_STATE, dtype=BF16),
        "B_bias": randn(heads, rank, D_STATE),
        "C_bias": randn(heads, rank, D_STATE),
    }
    if gated:
        arguments["z"] = randn(*tokens, heads, HEAD_DIM, dtype=BF16)
    if rank > 1:
        arguments |= {f"mimo_{part}": randn(heads, rank, HEAD_DIM) for part in "xzo"}
        arguments["interleaved"] = False
    return arguments


def scan_flops(batch, length, heads):
    """Reading and updating the state take a multiply-add each, for every element of it."""
    return 4 * batch * length * heads * HEAD_DIM * D_STATE


def ssd_scan(card):
    for batch, length, heads in SHAPES:
        arguments = ssd_arguments((batch, length), heads)
        card.report(
            f"SSD scan, batch {batch}, {length} tokens, {heads} heads",
            Kernel(custom_ops.ssd_scan, **arguments),
            {
                "mamba_ssm": partial(peers.mamba_ssm_scan, **arguments),
                "fla-core": partial(peers.fla_scan, **arguments),
            },
            flops=scan_flops(batch, length, heads),
        )


def ssd_scan_fp32(card):
    for batch, length, heads in SHAPES[:3]:
        kernel = Kernel(custom_ops.ssd_scan, **ssd_arguments((batch, length), heads, torch.float32))
        card.report(f"SSD scan, fp32, batch {batch}, {length} tokens, {heads} heads", kernel)


def ssd_step(card):
    for batch in (1, 64, 256):
        arguments = ssd_arguments((batch, 1), 80) | {"state": randn(batch, 80, HEAD_DIM, D_STATE)}
        before = arguments | {"state": arguments["state"].clone()}
        steps = {"mamba_ssm": peers.mamba_ssm_step, "vLLM": peers.vllm_step}
        card.report(
            f"SSD step, batch {batch}",
            Kernel(custom_ops.ssd_scan, **arguments),
            {name: partial(step, **before) for name, step in steps.items()},
        )


def seconds_a_step(op, arguments, window, steps):
    """`window` takes `steps` steps on the one token in `arguments`. Its last output is checked."""
    wide = {
        name: (x.expand(-1, steps, *x.shape[2:]) if name in op.row_axes else x).double()
        for name, x in arguments.items()
        if torch.is_tensor(x)
    }
    expected = op.reference(**arguments | wide)[0][:, -1]
    error = float((window().reshape(expected.shape) - expected).norm() / expected.norm())
    if not error < 1e-2:
        raise SystemExit(f"{op.name} is wrong after {steps} steps: relative error {error:.1e}")
    return seconds(window) / steps


def replay_window(op, arguments):
    """Steps on a ring until it is full, and then the one that writes the state."""
    batch, state = len(arguments["state"]), arguments["state"]
    packed = arguments | {name: arguments[name].clone() for name in op.states}
    packed |= {name: arguments[name][:, 0] for name in op.row_axes if name in arguments}
    memory = torch.empty(2 * state.numel(), device="cuda")
    y = packed[op.inputs[0]].new_empty(state.shape[:-1])
    steps = [
        RingStep(
            memory, [(b, 1, held, 0, DEFERRED if held < TOKENS else 1, 0) for b in range(batch)]
        )
        for held in range(TOKENS + 1)
    ]
    return lambda memory=memory: [step.run(op, y, packed) for step in steps][-1]


def report_replay(card, title, op, arguments, peer=None):
    """The floor reads the state in every step, and writes it in one of a window."""
    steps = TOKENS + 1
    ours = seconds_a_step(op, arguments, replay_window(op, arguments), steps)
    floor = arguments["state"].nbytes * (1 + 1 / steps) / card.bytes_per_second
    parts = [f"replay {1e6 * ours:.1f} us", f"floor {1e6 * floor:.1f} ({floor / ours:.0%})"]
    if peer and card.with_peers:
        theirs = seconds_a_step(op, arguments, peer(**arguments), peers.VLLM_WINDOW)
        parts.append(f"vLLM {1e6 * theirs:.1f} ({theirs / ours:.2f}x)")
    print(f"{title}: {'; '.join(parts)}", flush=True)


def ssd_replay(card):
    for name, dtype in [("fp32", torch.float32), ("bf16", BF16)]:
        for batch in (64, 256):
            state = randn(batch, 80, HEAD_DIM, D_STATE, dtype=dtype)
            arguments = ssd_arguments((batch, 1), 80) | {"state": state}
            title = f"SSD step with replay, {name} state, batch {batch}"
            report_replay(card, title, custom_ops.ssd_scan, arguments, peers.vllm_replay)


def ssd_packed(card):
    def packed(title, lengths):
        offsets = torch.tensor([0, *lengths]).cumsum(0).int()
        state = randn(len(lengths), 80, HEAD_DIM, D_STATE)
        arguments = ssd_arguments((sum(lengths),), 80) | {"state": state, "offsets": offsets}
        return card.report(f"SSD packed, {title}", Kernel(custom_ops.ssd_scan, **arguments))

    apart = packed("one prompt of 2048", [2048]) + packed("63 steps", [1] * 63)
    print(f"  {packed('both', [1] * 31 + [2048] + [1] * 32) / apart:.2f}x its parts")


def mamba3_scan(card):
    batch, length, heads = SHAPES[2]
    shape = f"batch {batch}, {length} tokens, {heads} heads"
    flops = scan_flops(batch, length, heads)
    for gated in (False, True):
        arguments = mamba3_arguments((batch, length), heads, 1, gated)
        siso = card.report(
            f"Mamba-3 SISO, {'gated' if gated else 'ungated'}, {shape}",
            Kernel(custom_ops.mamba3_scan, **arguments),
            {"mamba_ssm": partial(peers.mamba_ssm_siso, **arguments)},
            flops=flops,
        )
    kernel = Kernel(custom_ops.mamba3_scan, **mamba3_arguments((batch, length), heads, 4))
    mimo = card.report(f"Mamba-3 MIMO, rank 4, gated, {shape}", kernel, flops=4 * flops)
    print(f"  {mimo / siso:.2f}x the time of gated SISO")


def mamba3_step(card):
    for batch, rank in [(1, 1), (64, 1), (64, 4)]:
        states = {
            "angle_state": randn(batch, 80, D_STATE // 4),
            "state": randn(batch, 80, HEAD_DIM, D_STATE),
            "k_state": randn(batch, rank, 80, D_STATE),
            "x_state": randn(batch, 80, HEAD_DIM),
        }
        op, arguments = custom_ops.mamba3_scan, mamba3_arguments((batch, 1), 80, rank) | states
        card.report(f"Mamba-3 step, rank {rank}, batch {batch}", Kernel(op, **arguments))
        report_replay(card, "  with replay", op, arguments)


def delta_arguments(tokens, dtype=BF16):
    """Qwen3.5-0.8B's 16 heads of 128."""
    return {name: randn(*tokens, 16, 128, dtype=dtype) for name in "qkv"} | {
        "g": randn(*tokens, 16, dtype=dtype),
        "beta": randn(*tokens, 16, dtype=dtype),
        "A": -1 - 15 * torch.rand(16, device="cuda"),
        "dt_bias": randn(16) - 5,
        "beta_sigmoid": True,
    }


def delta_rule(card):
    for batch, length in [(1, 2048), (8, 4096), (1, 32768)]:
        arguments = delta_arguments((batch, length))
        card.report(
            f"Gated delta rule, batch {batch}, {length} tokens, 16 heads",
            Kernel(custom_ops.gated_delta_rule, **arguments),
            {"fla-core": partial(peers.fla_delta_rule, **arguments)},
            flops=6 * arguments["v"].numel() * 128,  # two reads of the state, and its update
        )


def delta_step(card):
    for batch in (1, 64, 256):
        arguments = delta_arguments((batch, 1)) | {"state": randn(batch, 16, 128, 128)}
        card.report(f"Delta step, batch {batch}", Kernel(custom_ops.gated_delta_rule, **arguments))
        report_replay(card, "  with replay", custom_ops.gated_delta_rule, arguments)


def selective_scan(card):
    for batch, length, channels in [
        (8, 4096, 1536),
        (64, 197, 384),
        (1, 2048, 1536),
        (64, 1, 5120),
    ]:
        kernel = Kernel(
            custom_ops.selective_scan,
            **{name: randn(batch, length, channels, dtype=BF16) for name in ("x", "dt", "z")},
            **{name: randn(batch, length, 1, 16, dtype=BF16) for name in "BC"},
            A=-1 - 15 * torch.rand(channels, 16, device="cuda"),
            D=randn(channels),
            dt_bias=randn(channels) - 4,
            state=randn(batch, channels, 16),
        )
        title = f"Selective scan, batch {batch}, {length} tokens, {channels} channels"
        card.report(title, kernel, exponentials=16 * batch * length * channels)


def directional_scan(card):
    """A layer of Vim-tiny, and one of the third stage of VMamba-tiny."""
    layers = {"Vim": ((197,), 16, 16, [0, 2]), "VMamba": ((14, 14), 1, 24, [0, 1, 2, 3])}
    for (name, (grid, d_state, rank, orders)), batch in product(layers.items(), (1, 64)):
        channels, is_vim = 384 * len(orders), name == "Vim"
        widths = {"x": channels if is_vim else 384, "dt": len(orders) * rank}
        widths |= dict.fromkeys("BC", len(orders) * d_state) | ({"z": 384} if is_vim else {})
        kernel = Kernel(
            custom_ops.directional_scan,
            **{key: randn(batch, *grid, width, dtype=BF16) for key, width in widths.items()},
            A=-1 - 15 * torch.rand(channels, d_state, device="cuda"),
            D=randn(channels),
            dt_bias=randn(channels) - 4,
            dt_weight=randn(channels, rank) / rank**0.5,
            orders=orders,
        )
        exponentials = d_state * batch * math.prod(grid) * channels
        card.report(f"Directional scan, {name}, batch {batch}", kernel, exponentials=exponentials)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        [
            ssd_scan,
            ssd_scan_fp32,
            ssd_step,
            ssd_replay,
            ssd_packed,
            mamba3_scan,
            mamba3_step,
            delta_rule,
            delta_step,
            selective_scan,
            directional_scan,
        ],
    )
