"""The CPU kernels of one recurrent layer of a small model, against the fastest stock peers."""

import torch
import torch.nn.functional as F

from benchmarks.cpu_timing import Node, ours, require_close, run_benchmarks
from ssmrt import custom_ops

HEADS, HEAD_DIM, D_STATE = 24, 64, 128
CHANNELS = HEADS * HEAD_DIM


def ssd_arguments(length):
    return {
        "x": torch.randn(1, length, HEADS, HEAD_DIM),
        "dt": torch.randn(1, length, HEADS) - 3,
        "A": -1 - 15 * torch.rand(HEADS),
        "B": torch.randn(1, length, 1, D_STATE),
        "C": torch.randn(1, length, 1, D_STATE),
        "D": torch.randn(HEADS),
        "state": torch.randn(1, HEADS, HEAD_DIM, D_STATE),
    }


def scan_cost(length, rank=1):
    """Reading and updating the state take a multiply-add each, for every element of it."""
    state = CHANNELS * D_STATE
    return {"flops": 4 * length * rank * state, "nbytes": 8 * (length * CHANNELS + state)}


def ssd(machine):
    """The peer is handed its steps, decays and scaled values ready made, and leaves out D."""
    for length in (512, 1):
        given = ssd_arguments(length)
        x, step = given["x"], F.softplus(given["dt"])
        q, k = (given[name].repeat(1, 1, HEADS, 1).flatten(2) for name in "CB")
        v, state = (x * step[..., None]).flatten(2), given["state"].mT.contiguous()
        peer = Node(
            "LinearAttention",
            [q, k, v, state, step * given["A"]],
            [torch.empty_like(v), state],
            domain="com.microsoft",
            q_num_heads=HEADS,
            kv_num_heads=HEADS,
            scale=1.0,
            update_rule="gated",
        )
        expected, _ = custom_ops.ssd_scan.reference(**given)
        require_close(peer().view_as(x) + given["D"][:, None] * x, expected)
        node = ours(custom_ops.ssd_scan, **given)
        machine.report(f"SSDScan {length}", node, {"LinearAttention": peer}, **scan_cost(length))


def mamba3(machine):
    """Against our own SSDScan with the same gate."""
    for length, rank in ((512, 1), (512, 4), (1, 1)):
        given = ssd_arguments(length) | {"z": torch.randn(1, length, HEADS, HEAD_DIM)}
        mimo = {f"mimo_{name}": torch.randn(HEADS, rank, HEAD_DIM) for name in "xzo"}
        node = ours(
            custom_ops.mamba3_scan,
            **{name: given[name] for name in ("x", "z", "dt", "D", "state")},
            **{name: torch.randn(1, length, HEADS) for name in ("A", "trap")},
            **{name: torch.randn(1, length, rank, 1, D_STATE) for name in "BC"},
            **{name: torch.randn(HEADS, rank, D_STATE) for name in ("B_bias", "C_bias")},
            **(mimo if rank > 1 else {}),
            angles=torch.randn(1, length, 1, 32),
            angle_state=torch.rand(1, HEADS, 32),
            k_state=torch.randn(1, rank, HEADS, D_STATE),
            x_state=torch.randn(1, HEADS, HEAD_DIM),
            interleaved=rank == 1,
        )
        peers = {"SSDScan": ours(custom_ops.ssd_scan, **given)}
        machine.report(f"Mamba3Scan {length}, rank {rank}", node, peers, **scan_cost(length, rank))


def delta_rule(machine):
    """At Qwen3.5-0.8B's 16 heads of 128, with a decay for each head, or each key channel (KDA)."""
    heads, size = 16, 128
    for kind, gate in (("", (heads,)), (", KDA", (heads, size))):
        for length in (512, 1):
            given = {name: torch.randn(1, length, heads, size) for name in "qkv"} | {
                "g": torch.randn(1, length, *gate) - 3,
                "beta": torch.randn(1, length, heads),
                "A": -1 - 15 * torch.rand(heads),
                "dt_bias": torch.randn(gate),
                "state": torch.randn(1, heads, size, size),
            }
            q, k, v, g, beta, A, dt_bias, state = given.values()
            state = state.clone()
            peer = Node(
                "GatedDeltaNet",
                [q, k, v, None, g, beta, state, (-A).log(), dt_bias],
                [torch.empty_like(v), state],
                domain="com.microsoft",
                gate_activation="softplus",
                beta_activation="sigmoid",
                qk_l2_norm=1,
            )
            given["beta_sigmoid"] = True
            require_close(peer(), custom_ops.gated_delta_rule.reference(**given)[0])
            machine.report(
                f"GatedDeltaRule {length}{kind}",
                ours(custom_ops.gated_delta_rule, **given),
                {"GatedDeltaNet": peer},
                flops=6 * length * state.numel(),  # two reads of the state, and its update
                nbytes=4 * (4 * v.numel() + g.numel() + 2 * state.numel()),
            )


def stepwise_loop(x, dt, A, B, C, D, z, state):
    """A loop whose temporaries stay in the cache: faster than one over precomputed decays."""
    step = F.softplus(dt[0])
    weighted, S, outputs = step * x[0], state[0], []
    for t in range(x.shape[1]):
        S = torch.addcmul(weighted[t, :, None] * B[0, t], (step[t, :, None] * A).exp_(), S)
        outputs.append(S @ C[0, t, 0])
    return (torch.stack(outputs) + D * x) * F.silu(z)


def selective(machine):
    for length in (512, 1):
        given = {
            "x": torch.randn(1, length, CHANNELS),
            "dt": torch.randn(1, length, CHANNELS) - 3,
            "A": -torch.arange(1.0, 17).repeat(CHANNELS, 1),
            "B": torch.randn(1, length, 1, 16),
            "C": torch.randn(1, length, 1, 16),
            "D": torch.randn(CHANNELS),
            "z": torch.randn(1, length, CHANNELS),
            "state": torch.randn(1, CHANNELS, 16),
        }
        require_close(stepwise_loop(**given), custom_ops.selective_scan.reference(**given)[0])
        machine.report(
            f"SelectiveScan {length}",
            ours(custom_ops.selective_scan, **given),
            {"PyTorch loop": lambda given=given: stepwise_loop(**given)},
            flops=2 * 12 * length * CHANNELS * 16,  # an exponential is nine vector operations
            nbytes=4 * CHANNELS * (4 * length + 3 * 16),
        )


def convolution(machine):
    """Each peer gets the channels-first layout that it prefers."""
    channels = CHANNELS + 2 * D_STATE
    x, weight, bias = torch.randn(1, 512, channels), torch.randn(channels, 4), torch.randn(channels)
    node = ours(custom_ops.causal_conv1d, x=x, weight=weight, bias=bias, activation="silu")
    first, filters = x.mT.contiguous(), weight[:, None]
    peers = {
        "torch": lambda: F.silu(F.conv1d(first, filters, bias, padding=3, groups=channels))[
            ..., :-3
        ],
        "CausalConvWithState": Node(
            "CausalConvWithState",
            [first, filters, bias],
            [torch.empty_like(first), torch.empty(1, channels, 3)],
            domain="com.microsoft",
            constant=[1, 2],
            activation="silu",
        ),
    }
    for peer in peers.values():
        require_close(peer().mT, node())
    machine.report("CausalConv1d 512", node, peers, flops=8 * x.numel(), nbytes=8 * x.numel())


def norm(machine):
    x, residual, weight = torch.randn(1, 512, 768), torch.randn(1, 512, 768), torch.randn(768)
    node = ours(custom_ops.rms_norm, x=x, weight=weight, residual=residual)
    peer = Node(
        "SkipSimplifiedLayerNormalization",
        [x, residual, weight],
        [torch.empty_like(x), None, None, torch.empty_like(x)],
        domain="com.microsoft",
        epsilon=1e-5,
    )
    require_close(peer(), node())
    peers = {"SkipSimplifiedLayerNormalization": peer}
    machine.report("RMSNorm 512", node, peers, flops=4 * x.numel(), nbytes=16 * x.numel())


if __name__ == "__main__":
    run_benchmarks(__doc__, [ssd, mamba3, delta_rule, selective, convolution, norm])
