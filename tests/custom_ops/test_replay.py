"""The replay kernels against float64, on random schedules of decoding, drafts and undoing them."""

import math
import random

import pytest
import torch

from benchmarks.rings import DEFERRED, ENTRIES, TOKENS, RingStep
from benchmarks.state_accuracy import OPS, errors_after
from ssmrt.runtime.native.kernel_log import logging_kernels
from tests.custom_ops import problems
from tests.custom_ops.batches import dense
from tests.custom_ops.calls import BF16, FP16, FP32, TOLERANCES

CASES = {
    "ssd": (problems.ssd_scan, {"d_state": 8}),
    "ssd, published": (problems.ssd_scan, {"head_dim": 64, "d_state": 128, "without": ["z"]}),
    "ssd, wide": (problems.ssd_scan, {"head_dim": 80, "d_state": 132, "D_per_channel": True}),
    "ssd, bare": (problems.ssd_scan, {"head_dim": 8, "d_state": 64, "without": ["D", "dt_bias"]}),
    "delta": (problems.gated_delta_rule, {"key_dim": 128, "value_dim": 128}),
    "delta, wide": (problems.gated_delta_rule, {"key_dim": 192, "value_dim": 40}),
    "delta, plain": (problems.gated_delta_rule, {"key_dim": 12, "raw": False, "normalize": False}),
    "kda": (problems.gated_delta_rule, {"key_dim": 96, "value_dim": 70, "per_channel": True}),
    "kda, wide": (problems.gated_delta_rule, {"key_dim": 256, "per_channel": True}),
    "siso": (problems.mamba3_scan, {"head_dim": 64, "d_state": 128, "pairs": 32}),
    "siso, small": (
        problems.mamba3_scan,
        {"head_dim": 24, "d_state": 16, "pairs": 3, "angles_per_head": True, "without": ["z"]},
    ),
    "mimo": (problems.mamba3_scan, {"head_dim": 64, "d_state": 128, "rank": 4, "pairs": 64}),
    "mimo, normed": (
        problems.mamba3_scan,
        {"d_state": 12, "rank": 2, "normed": True, "angles_per_head": True, "without": ["z"]},
    ),
    "mamba1": (problems.selective_scan, {"channels": 140, "d_state": 16}),
    "mamba1, odd": (problems.selective_scan, {"d_state": 37, "without": ["z", "D"]}),
    "conv": (problems.causal_conv1d, {"channels": 520}),
    "conv, 3 taps": (problems.causal_conv1d, {"channels": 12, "width": 3, "activation": "none"}),
    "conv, 7 taps": (problems.causal_conv1d, {"width": 7, "without": ["bias"]}),
}


class Scheduled:
    """The sequences of a dense call, each in the slot of its number. The first starts afresh."""

    def __init__(self, call, device, state_type=FP32):
        self.op, self.device = call.op, device
        self.count, self.length = call.inputs[call.op.inputs[0]].shape[:2]
        for name in self.op.states:
            call.arguments[name][0] = 0
        wide = {name: x.double() for name, x in call.inputs.items()}
        self.expected = self.op.reference(**wide, **call.attributes)
        self.arguments = {name: x.to(device, copy=True) for name, x in call.inputs.items()}
        self.arguments |= call.attributes | {"state": self.arguments["state"].to(state_type)}
        for name in self.op.states:
            self.arguments[name][0] = math.nan
        self.by_token = {
            name: call.inputs[name].flatten(0, 1) for name in self.op.row_axes if name in wide
        }
        self.memory = torch.full((self.count << 16,), math.nan, device=device)
        self.y = torch.full(self.expected[0].shape, math.nan, dtype=call.dtype)
        self.done, self.held, self.first = ([0] * self.count for _ in range(3))

    def step(self, moves):
        """Each move is (slot, sure tokens, accepted drafts, rejected drafts, whether to defer)."""
        rows, tokens = [], []
        for slot, sure, accepted, rejected, defers in moves:
            held, done, length = self.held[slot], self.done[slot], sure + accepted + rejected
            is_fresh = slot == 0 and done == 0
            waits = (defers and held + length <= TOKENS and not is_fresh) or held + sure == 0
            rows.append(
                (slot, length, held, self.first[slot], DEFERRED if waits else sure, is_fresh)
            )
            start = slot * self.length + done
            tokens += [*range(start, start + sure + accepted), *[-1] * rejected]
            written = 0 if waits else held + sure
            self.first[slot] = (self.first[slot] + written) % ENTRIES
            self.held[slot] += sure + accepted - written
            self.done[slot] += sure + accepted
        tokens = torch.tensor(tokens, dtype=torch.int64)
        packed = {name: x[tokens] for name, x in self.by_token.items()}
        for x in packed.values():
            x[tokens < 0] = math.nan  # so that any trace of a rejected draft shows
        packed = {name: x.to(self.device) for name, x in packed.items()}
        y = torch.empty(len(tokens), *self.y.shape[2:], dtype=self.y.dtype, device=self.device)
        y = RingStep(self.memory, rows).run(self.op, y, self.arguments | packed).cpu()
        self.y.flatten(0, 1)[tokens[tokens >= 0]] = y[tokens >= 0]

    def run_randomly(self, seed, deferring=0.85):
        draw = random.Random(seed)
        while min(self.done) < self.length:
            moves, decodes = [], draw.random() < 0.7
            for slot in draw.sample(range(self.count), draw.randint(1, self.count)):
                left = self.length - self.done[slot]
                sure = min(1 if decodes else draw.choice([0, 1, 1, 2, TOKENS]), left)
                drafts = draw.choice([0, draw.randint(0, TOKENS - sure)]) if sure > decodes else 0
                accepted = min(draw.randint(0, drafts), left - sure)
                moves.append((slot, sure, accepted, drafts - accepted, draw.random() < deferring))
            self.step(moves)
        return self.results()

    def results(self):
        self.step([(slot, 0, 0, 0, False) for slot in range(self.count)])
        return [self.y, *(self.arguments[name].cpu() for name in self.op.states)]


def error_of(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_any_schedule_gives_the_recurrence(case, dtype, torch_device):
    make, sizes = CASES[case]
    call = make(dense(3, 48), **sizes).to(dtype)
    scheduled = Scheduled(call, torch_device)
    y, *states = scheduled.run_randomly(f"{case} {dtype}")
    assert error_of(y, scheduled.expected[0]) < TOLERANCES[dtype]
    for name, state, expected in zip(call.op.states, states, scheduled.expected[1:], strict=True):
        if name == "angle_state":
            state = state - 2 * math.pi * ((state - expected) / (2 * math.pi)).round()
        assert error_of(state, expected) < TOLERANCES[FP32], name


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["ssd, published", "ssd, wide"])
def test_the_checkpoint_may_be_bf16(case):
    make, sizes = CASES[case]
    scheduled = Scheduled(make(dense(3, 48), **sizes).to(BF16), "cuda", BF16)
    for actual, expected in zip(scheduled.run_randomly(case), scheduled.expected, strict=True):
        assert error_of(actual, expected) < TOLERANCES[BF16]


@pytest.mark.parametrize("case", CASES)
def test_the_cpu_gives_the_bits_of_plain_steps(case):
    make, sizes = CASES[case]
    call = make(dense(2, 24), **sizes)
    actual = Scheduled(call, "cpu").run_randomly(case, deferring=0)
    arguments, outputs = dict(call.arguments), []
    for t in range(24):
        token = {
            name: x[:, t : t + 1] for name, x in call.inputs.items() if name in call.op.row_axes
        }
        y, *states = call.op(**arguments | token)
        arguments |= zip(call.op.states, states, strict=True)
        outputs.append(y)
    for ours, plain in zip(actual, [torch.cat(outputs, 1), *states], strict=True):
        assert torch.equal(ours, plain)


@pytest.mark.parametrize("case", ["ssd, published", "delta", "siso", "mimo", "mamba1", "conv"])
def test_a_deferred_step_leaves_the_state_unwritten(case, torch_device):
    make, sizes = CASES[case]
    call = make(dense(2, TOKENS), **sizes)
    scheduled = Scheduled(call, torch_device)
    with logging_kernels(tune=False) as log:
        for _ in range(TOKENS):
            scheduled.step([(1, 1, 0, 0, True)])
    streams = torch_device == "cuda" and case in ("ssd, published", "delta", "siso")
    assert [choice.kernel for choice in log.choices] == ["replay_step" if streams else "replay"]
    assert error_of(scheduled.y[1], scheduled.expected[0][1]) < TOLERANCES[FP32]
    for name in call.op.states:
        assert torch.equal(scheduled.arguments[name][1].cpu(), call.inputs[name][1])


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_deferring_loses_no_accuracy_over_thousands_of_steps(name, torch_device):
    if torch_device == "cpu" and name != "Mamba-2":
        pytest.skip("a CPU defers only Mamba-2's state")
    plain, replayed = (errors_after(4096, name, torch_device, defers) for defers in (False, True))
    assert replayed.output < 1.5 * plain.output and replayed.state < 1.5 * plain.state
