"""What a compiled module costs besides its kernels: opening it, planning a shape, and one call.

It takes exported files, such as those that `benchmarks.modules` keeps.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx.parser

from ssmrt.runtime import Session
from ssmrt.runtime.session import backend_of
from ssmrt.runtime.tools.bench import example_inputs

PLANS, CALLS = 5, 1000
ONE_NODE = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Neg(x) }'


def open_and_plan(path, device, batch, length):
    start = time.perf_counter()
    with Session(path, device, 1) as session:
        opening, inputs = time.perf_counter() - start, example_inputs(session, batch, length)
        totals = [0]
        for _ in range(PLANS):
            session.release_memory()  # which drops the plan
            session.run(inputs)
            totals.append((compiled := backend_of(session).compiled).planning_nanoseconds)
    nodes = sum(region.nodes for region in compiled.regions)
    steps = sum(sum(region.steps.values()) for region in compiled.regions)
    print(
        f"{path.name}: {len(compiled.regions)} region(s) of {nodes} nodes, {steps} steps; opens in "
        f"{opening:.2f} s, plans in {min(np.diff(totals)) / 1e6:.2f} ms",
        flush=True,
    )


def median_microseconds(action):
    spans = []
    for _ in range(CALLS):
        start = time.perf_counter()
        action()
        spans.append(time.perf_counter() - start)
    return 1e6 * statistics.median(spans)


def call(device):
    """A graph of one tiny kernel. On a GPU, PyTorch's launch and wait for one is the floor."""
    x = np.ones(64, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(ONE_NODE), path := Path(folder) / "one.onnx")
        session = Session(path, device, 1)
    assert np.array_equal(session.run({"x": x})["y"], -x)
    print(f"a call on arrays: {median_microseconds(lambda: session.run({'x': x})):.1f} us")
    if session.device.startswith("cuda"):
        import torch

        on_gpu = torch.from_numpy(x).cuda()
        assert torch.equal(torch.from_dlpack(session.run({"x": on_gpu})["y"]), -on_gpu)
        ours = median_microseconds(lambda: session.run({"x": on_gpu}))
        floor = median_microseconds(lambda: (-on_gpu, torch.cuda.synchronize()))
        print(f"a call on GPU tensors: {ours:.1f} us; PyTorch {floor:.1f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128, help="of the other free axes")
    options = parser.parse_args()
    for path in options.files:
        open_and_plan(path, options.device, options.batch, options.length)
    call(options.device)


if __name__ == "__main__":
    main()
