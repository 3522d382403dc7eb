"""What the CPU kernel benchmarks share: one-node sessions, the floor, and timing in turns."""

import argparse
import contextlib
import math
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort
import torch

from ssmrt.custom_ops import DOMAIN, VERSION
from ssmrt.runtime.native.library import describe_library, library_path

_ELEMENT_TYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.int32: ir.DataType.INT32,
    torch.bool: ir.DataType.BOOL,
}
_ROUNDS = 3
_SECONDS_PER_TURN = 0.08
_CORES = sorted(os.sched_getaffinity(0))


def pin_threads():
    """Put Python's threads on one core and the pools' workers on the next ones. Linux only.

    A virtual machine's scheduler may otherwise leave two spinning threads on the same core.
    """
    callers = {thread.native_id for thread in threading.enumerate()}
    others = _CORES[1 : torch.get_num_threads()] or _CORES[:1]
    ids = sorted(int(task.name) for task in Path("/proc/self/task").iterdir())
    for index, thread in enumerate(ids):
        with contextlib.suppress(ProcessLookupError):
            core = _CORES[0] if thread in callers else others[index % len(others)]
            os.sched_setaffinity(thread, {core})


def unpin_caller():
    """A library that counts the cores as it opens a model must see them all."""
    os.sched_setaffinity(0, _CORES)


class Node:
    """One node in its own session, with its inputs and outputs bound once.

    None is an absent input or output. An output that is also an input is updated in place.
    """

    def __init__(self, op_type, inputs, outputs, *, domain="", opset=20, constant=(), **attributes):
        def value(name, tensor):
            return ir.val(name, _ELEMENT_TYPES[tensor.dtype], list(tensor.shape))

        given = [None if x is None else value(f"in{i}", x) for i, x in enumerate(inputs)]
        made = [ir.val("") if y is None else value(f"out{i}", y) for i, y in enumerate(outputs)]
        for i in constant:
            given[i].const_value = ir.tensor(inputs[i], name=given[i].name)
        fed = [i for i, x in enumerate(inputs) if x is not None and i not in constant]
        graph = ir.Graph(
            [given[i] for i in fed],
            [output for output in made if output.name],
            nodes=[ir.node(op_type, given, attributes, domain=domain, outputs=made)],
            initializers=[given[i] for i in constant],
            opset_imports={"": opset, "com.microsoft": 1, DOMAIN: VERSION},
            name=op_type,
        )
        options = ort.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("ssmrt.threads", str(torch.get_num_threads()))
        # By default an idle session's threads spin on into the next contender's turn.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
        options.register_custom_ops_library(library_path())
        model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
        self._session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._binding = self._session.io_binding()
        for i in fed:
            self._binding.bind_input(f"in{i}", *_memory(inputs[i]))
        for i, y in enumerate(outputs):
            if y is not None:
                self._binding.bind_output(f"out{i}", *_memory(y))
        self._tensors = inputs, outputs

    def __call__(self):
        self._session.run_with_iobinding(self._binding)
        return self._tensors[1][0]


def _memory(tensor):
    assert tensor.is_contiguous()
    return "cpu", 0, int(_ELEMENT_TYPES[tensor.dtype]), tensor.shape, tensor.data_ptr()


def ours(op, **arguments):
    """A node of one of our ops, checked against its reference. States are updated in place."""
    with torch.no_grad():
        expected = op.reference(**arguments)
    expected = expected if isinstance(expected, tuple) else (expected,)
    outputs = [y.contiguous().clone() for y in expected]
    states = [name for name in op.inputs if name.endswith(("state", "pool"))]
    for i, name in enumerate(states, start=1):
        if name in arguments:
            arguments[name] = outputs[i].copy_(arguments[name])
    inputs = [arguments.pop(name, None) for name in op.inputs]
    while inputs[-1] is None:
        inputs.pop()
    outputs[0].zero_()
    node = Node(op.op_type, inputs, outputs, domain=DOMAIN, **arguments)
    require_close(node(), expected[0])
    return node


def require_close(actual, expected, tolerance=None):
    tolerance = tolerance or (1e-4 if expected.dtype == torch.float32 else 1e-2)
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    if not error < tolerance:
        raise SystemExit(f"wrong result: relative error {error:.1e}")


def best_seconds(runs, rounds=_ROUNDS):
    """The fastest call of each of `runs`. They take turns, so a slow spell falls on all."""
    best = dict.fromkeys(runs, math.inf)
    pin_threads()
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.02)  # the last contender's threads stop spinning
            end = time.perf_counter() + _SECONDS_PER_TURN
            calls = 0
            while (start := time.perf_counter()) < end or calls < 2:
                run()
                best[name] = min(best[name], time.perf_counter() - start)
                calls += 1
    return best


@dataclass(frozen=True)
class Machine:
    """What stock onnxruntime reaches on a large product, and on weights far beyond the cache."""

    flops: float
    bytes_per_second: float

    @classmethod
    def measure(cls):
        def product(rows, depth, columns):
            operands = [torch.ones(rows, depth), torch.ones(depth, columns)]
            return Node("MatMul", operands, [torch.empty(rows, columns)], constant=[1])

        best = best_seconds({"gemm": product(512, 768, 3352), "matvec": product(1, 4096, 16384)})
        return cls(2 * 512 * 768 * 3352 / best["gemm"], 4 * 4096 * 16384 / best["matvec"])

    def report(self, title, node, peers, *, flops, nbytes):
        """Time `node` and its `peers`, print one line, and return its gain over the fastest."""
        best = best_seconds({"ours": node} | peers)
        floor = max(flops / self.flops, nbytes / self.bytes_per_second)
        times = ", ".join(f"{name} {1e6 * seconds:.0f}" for name, seconds in best.items())
        gain = min(best[name] for name in peers) / best["ours"]
        print(f"{title}: {times}, floor {1e6 * floor:.0f} us; {gain:.2f}x", flush=True)
        return gain


def run_benchmarks(description, parts):
    """Measure the machine and give it to each of `parts` that the command line chooses."""
    parser = argparse.ArgumentParser(description=description)
    names = {part.__name__: part for part in parts}
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=list(names), default=list(names))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    machine = Machine.measure()
    print(
        f"{describe_library().simd}, {options.threads} threads; "
        f"{machine.flops / 1e9:.0f} GFLOP/s, {machine.bytes_per_second / 1e9:.1f} GB/s"
    )
    for name in options.only:
        names[name](machine)
