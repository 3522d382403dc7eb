"""What the GPU kernel benchmarks share: the check, timing by graph replay, and the floor."""

import argparse
import ctypes
import json
import statistics
from dataclasses import dataclass, field

import torch

from ssmrt.custom_ops.core import native

_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_SECONDS_PER_GRAPH = 2e-3
_REPLAYS = 9
_EXPONENTIALS_PER_CYCLE = 16  # for each multiprocessor


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


def seconds(run):
    """The median time of `run` in a CUDA graph, which leaves Python's and launches' costs out."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay(graph):
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def capture(calls):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for _ in range(calls):
            run()
        graph.capture_end()
        replay(graph)
        return graph

    run()
    calls = max(2, min(100, round(_SECONDS_PER_GRAPH / replay(capture(1)))))
    graph = capture(calls)
    return statistics.median(replay(graph) for _ in range(_REPLAYS)) / calls


class Kernel:
    """One call of one of our ops, checked against float64. Its states are updated in place."""

    def __init__(self, op, **arguments):
        self.op, self.arguments = op, arguments
        wide = {
            name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x
            for name, x in arguments.items()
        }
        expected = op.reference(**wide)
        expected = expected if isinstance(expected, tuple) else (expected,)
        self.expected = expected[0]
        self.outputs = [torch.empty(y.shape, device="cuda") for y in expected]
        self.outputs[0] = self.outputs[0].to(arguments[op.inputs[0]].dtype).fill_(torch.nan)
        for i, name in enumerate((name for name in op.inputs if name.endswith("state")), start=1):
            self.outputs[i] = arguments.get(name, self.outputs[i])
        self.check()

    def check(self):
        """Run once, note which kernel that was, and stop unless the output is `expected`."""
        library = native._library()
        library.ssmrt_end_kernel_log.restype = ctypes.c_char_p
        library.ssmrt_begin_kernel_log(0)
        self.error = self.error_of(self())
        choices = json.loads(library.ssmrt_end_kernel_log())["choices"]
        self.name = choices[0]["kernel"] if choices else self.op.name
        offers = choices[0]["candidates"] if choices else []
        self.candidates = [offer["name"] for offer in offers if "declined" not in offer]
        self.require_accuracy(self.error, self.name)

    def __call__(self):
        self.op.run_into(self.outputs, **self.arguments)
        return self.outputs[0]

    def error_of(self, y):
        return float((y.reshape(self.expected.shape) - self.expected).norm() / self.expected.norm())

    def check_rerun(self, name):
        """Stop unless the output is still `expected`, if no state has moved on since."""
        if len(self.outputs) == 1:
            self.outputs[0].fill_(torch.nan)
            self.require_accuracy(self.error_of(self()), name)

    def require_accuracy(self, error, name):
        if not error < _TOLERANCES[self.outputs[0].dtype]:
            raise SystemExit(f"{self.op.name} is wrong in {name}: relative error {error:.1e}")

    def seconds_of(self, candidate):
        native._library().ssmrt_prefer_kernel(candidate.encode())
        try:
            self.check_rerun(candidate)
            return seconds(self)
        finally:
            native._library().ssmrt_prefer_kernel(None)

    @property
    def nbytes(self):
        """Every input read once, and every output written once."""
        tensors = [*self.arguments.values(), *self.outputs]
        return sum(x.nbytes for x in tensors if torch.is_tensor(x))


@dataclass(frozen=True)
class Result:
    """One call's times in seconds, and its relative errors against float64."""

    title: str
    kernel: str
    seconds: float
    error: float
    floor: float
    peer_seconds: dict[str, float]
    peer_errors: dict[str, float]

    @property
    def gain(self):
        """Over the fastest peer."""
        return min(self.peer_seconds.values()) / self.seconds


@dataclass(frozen=True)
class Card:
    """What a large copy and a large bf16 product reach, and what the command line asked for."""

    bytes_per_second: float
    flops: float
    exponentials_per_second: float
    with_peers: bool
    with_candidates: bool
    results: list[Result] = field(default_factory=list)

    @classmethod
    def measure(cls, with_peers, with_candidates):
        source, matrix = randn(2**28), randn(8192, 8192, dtype=torch.bfloat16)
        target = torch.empty_like(source)
        # A kernel does the copying: in a graph, copy_() reaches only two thirds of the bandwidth.
        card = torch.cuda.get_device_properties()
        return cls(
            2 * source.nbytes / seconds(lambda: torch.neg(source, out=target)),
            2 * 8192**3 / seconds(lambda: matrix @ matrix),
            _EXPONENTIALS_PER_CYCLE * card.multi_processor_count * card.clock_rate * 1e3,
            with_peers,
            with_candidates,
        )

    def __str__(self):
        return (
            f"{torch.cuda.get_device_name()}: {self.bytes_per_second / 1e12:.2f} TB/s, "
            f"{self.flops / 1e12:.0f} TFLOP/s, {self.exponentials_per_second / 1e12:.2f} Texp/s"
        )

    def report(self, title, kernel, peers=None, *, flops=0, exponentials=0):
        """Time `kernel` and its `peers`, print and keep the result, and return our time."""
        ours = seconds(kernel)
        floor = max(
            kernel.nbytes / self.bytes_per_second,
            flops / self.flops,
            exponentials / self.exponentials_per_second,
        )
        parts = [
            f"{kernel.name} {1e6 * ours:.1f} us, error {kernel.error:.1e}",
            f"floor {1e6 * floor:.1f} ({floor / ours:.0%})",
        ]
        result = Result(title, kernel.name, ours, kernel.error, floor, {}, {})
        for name, prepare in (peers or {}).items() if self.with_peers else ():
            peer = prepare()
            error, theirs = kernel.error_of(peer()), seconds(peer)
            result.peer_seconds[name], result.peer_errors[name] = theirs, error
            parts.append(f"{name} {1e6 * theirs:.1f} ({theirs / ours:.2f}x), error {error:.1e}")
        if self.with_candidates:
            others = [name for name in kernel.candidates if name != kernel.name]
            parts += [f"{name} {1e6 * kernel.seconds_of(name):.1f}" for name in others]
        print(f"{title}: {'; '.join(parts)}", flush=True)
        self.results.append(result)
        return ours


def run_benchmarks(description, parts):
    """Measure the GPU and give it to each of `parts` that the command line chooses."""
    return run_parts(parts, command_line(description, parts).parse_args())


def command_line(description, parts):
    parser = argparse.ArgumentParser(description=description)
    names = [part.__name__ for part in parts]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--no-peers", action="store_true", help="need no other package")
    parser.add_argument("--candidates", action="store_true", help="time our other kernels too")
    return parser


def run_parts(parts, options):
    names = {part.__name__: part for part in parts}
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        card = Card.measure(not options.no_peers, options.candidates)
        print(card)
        for name in options.only:
            names[name](card)
    return card
