"""Streams frame by frame: a call's overhead, and GTCRN against its authors' streaming files.

GTCRN needs a checkout of github.com/Xiaobin-Rong/gtcrn, whose code this runs.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from torch import nn

from benchmarks.cpu_timing import best_seconds, require_close
from ssmrt.export import export, stand_ins
from ssmrt.runtime import Session, library_path

CALLS = 100
FRAMES = 32


def bare_stream(path, threads, *, compiled=False):
    """A function of a signal's pieces: the loop that one would write over onnxruntime itself."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if compiled:
        options.add_session_config_entry("ssmrt.provider.device", "host")
    options.register_custom_ops_library(library_path())
    session = ort.InferenceSession(path, options, None if compiled else ["CPUExecutionProvider"])
    x, *states = session.get_inputs()
    names, outputs = [state.name for state in states], [y.name for y in session.get_outputs()]
    zeros = [
        np.zeros([n if isinstance(n, int) else 1 for n in s.shape], np.float32) for s in states
    ]

    def run(pieces):
        state, results = zeros, []
        for piece in pieces:
            y, *state = session.run(
                outputs, dict(zip(names, state, strict=True), **{x.name: piece})
            )
            results.append(y)
        return results

    return run


def our_stream(path, threads):
    stream = Session(path, "cpu", threads).stream()

    def run(pieces):
        stream.reset()
        return [stream.run({"x": piece})["output"] for piece in pieces]

    return run


def microseconds_a_piece(streams, x, axis, expected):
    pieces = [piece.contiguous().numpy() for piece in x.split(1, axis)]
    for stream in streams.values():
        require_close(torch.from_numpy(np.concatenate(stream(pieces), axis)), expected)
    best = best_seconds({name: lambda run=run: run(pieces) for name, run in streams.items()})
    return {name: 1e6 * seconds / len(pieces) for name, seconds in best.items()}


def overhead(folder, threads):
    with stand_ins():
        from mamba_ssm import Mamba

    shapes = [{0: "batch", 1: torch.export.Dim("time", max=4096)}]  # so that there is a condition
    for layers in (1, 4, 8):
        module = nn.Sequential(*(Mamba(16) for _ in range(layers))).eval()
        for layer in module:
            layer.out_proj.weight *= 8  # or the signal would fade to nothing
        x, path = torch.randn(1, CALLS, 16), folder / f"mamba_{layers}.onnx"
        if not path.exists():
            export(module, x, path, input_names=["x"], dynamic_shapes=shapes, stream=True)
        bare = bare_stream(path, threads, compiled=True)
        streams = {"ours": our_stream(path, threads), "bare": bare}
        ours, bare = microseconds_a_piece(streams, x, 1, module(x)).values()
        print(f"{2 * layers} states: ours {ours:.1f} us, bare {bare:.1f} (+{ours - bare:.1f})")


def gtcrn(checkout, folder, threads):
    stored = checkout / "stream" / "onnx_models"
    module = runpy.run_path(checkout / "stream" / "gtcrn.py")["GTCRN"]().eval()
    module.load_state_dict(torch.load(stored / "model_trained_on_dns3.tar", "cpu")["model"])
    x = torch.randn(1, 257, FRAMES, 2)
    streams = {
        name: bare_stream(stored / name, threads) for name in ("gtcrn.onnx", "gtcrn_simple.onnx")
    }
    for name, length, shapes in (("one frame", 1, None), ("free", 8, [{0: "batch", 2: "time"}])):
        path = folder / f"gtcrn_{length}.onnx"
        if not path.exists():
            example = x[:, :, :length]
            print(
                export(module, example, path, input_names=["x"], dynamic_shapes=shapes, stream=True)
            )
        streams[f"ours, {name}"] = our_stream(path, threads)
    times = microseconds_a_piece(streams, x, 2, module(x))
    peer = min(times["gtcrn.onnx"], times["gtcrn_simple.onnx"])
    for name, time in times.items():
        print(f"GTCRN, {name}: {time:.0f} us a frame ({peer / time:.2f}x)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--gtcrn", type=Path, metavar="CHECKOUT")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    overhead(options.folder, options.threads)
    if options.gtcrn:
        gtcrn(options.gtcrn, options.folder, options.threads)


if __name__ == "__main__":
    main()
