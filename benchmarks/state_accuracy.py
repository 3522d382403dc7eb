"""The error of decoding against float64 after many steps, with and without state replay.

python -m benchmarks.state_accuracy [--device cuda] [--steps 4096]

Activations are fp32, so that the state's own error shows. The heads remember for between one token
and several thousand.
"""

import argparse
from dataclasses import dataclass

import torch

from benchmarks.rings import DEFERRED, TOKENS, RingStep
from ssmrt import custom_ops

OPS = {
    "Mamba-2": custom_ops.ssd_scan,
    "Mamba-3": custom_ops.mamba3_scan,
    "Gated delta rule": custom_ops.gated_delta_rule,
}
HEADS, HEAD_DIM, D_STATE, PAIRS, COMPARED = 8, 64, 128, 32, 64


@dataclass(frozen=True)
class Errors:
    """Relative, of the last `COMPARED` outputs and of the final state."""

    output: float
    state: float


def draw(name, steps):
    """One sequence's inputs by token, and the other arguments with zero states."""

    def by_token(**shapes):
        return {key: torch.randn(steps, *shape) for key, shape in shapes.items()}

    rates = -torch.logspace(-3, 1, HEADS)
    fixed = {
        "dt_bias": torch.full((HEADS,), -2.5),
        "state": torch.zeros(1, HEADS, HEAD_DIM, D_STATE),
    }
    values, key = (HEADS, HEAD_DIM), (1, D_STATE)
    if name == "Mamba-2":
        return by_token(x=values, dt=[HEADS], B=key, C=key), fixed | {"A": rates}
    if name == "Gated delta rule":
        inputs = by_token(q=key, k=key, v=values, g=[HEADS], beta=[HEADS])
        return inputs, fixed | {"A": rates, "beta_sigmoid": True}
    inputs = by_token(
        x=values, dt=[HEADS], trap=[HEADS], angles=(1, PAIRS), B=(1, *key), C=(1, *key)
    )
    shapes = {"angle_state": (HEADS, PAIRS), "k_state": (1, HEADS, D_STATE), "x_state": values}
    fixed |= {state: torch.zeros(1, *shape) for state, shape in shapes.items()}
    fixed |= {bias: torch.randn(HEADS, *key) for bias in ("B_bias", "C_bias")}
    return inputs | {"A": (1 + 1 / rates).repeat(steps, 1)}, fixed


def errors_after(steps, name, device, defers, state_type=torch.float32):
    torch.manual_seed(0)
    op, (inputs, fixed) = OPS[name], draw(name, steps)
    inputs, fixed = (
        {key: x.to(device) if torch.is_tensor(x) else x for key, x in given.items()}
        for given in (inputs, fixed)
    )
    wide = {key: x[None].double() for key, x in inputs.items()}
    wide |= {key: x.double() if torch.is_tensor(x) else x for key, x in fixed.items()}
    expected = dict(zip(["y", *op.states], op.reference(**wide), strict=True))

    fixed["state"] = fixed["state"].to(state_type)
    y, memory = (
        torch.empty(steps, 1, HEADS, HEAD_DIM, device=device),
        torch.empty(1 << 16, device=device),
    )
    for t in range(steps):
        if defers:
            held = t % (TOKENS + 1)
            checkpoint = 1 if held == TOKENS or t == steps - 1 else DEFERRED
            token = {key: x[t : t + 1] for key, x in inputs.items()}
            RingStep(memory, [(0, 1, held, 0, checkpoint, False)]).run(op, y[t], fixed | token)
        else:
            token = {key: x[None, t : t + 1] for key, x in inputs.items()}
            op.run_into([y[t][None], *map(fixed.get, op.states)], **fixed | token)

    def error(actual, wanted):
        return float((actual - wanted).norm() / wanted.norm())

    return Errors(
        error(y[-COMPARED:, 0], expected["y"][0, -COMPARED:]),
        error(fixed["state"], expected["state"]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=4096)
    options = parser.parse_args()
    cases = [(name, torch.float32) for name in OPS]
    for name, state_type in cases + [("Mamba-2", torch.bfloat16)] * (options.device != "cpu"):
        for defers in (False, True):
            errors = errors_after(options.steps, name, options.device, defers, state_type)
            title = f"{name}, {state_type} state, {'replay' if defers else 'plain steps'}"
            print(f"{title}: outputs {errors.output:.1e}, state {errors.state:.1e}", flush=True)


if __name__ == "__main__":
    main()
