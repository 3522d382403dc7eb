"""Every GEMM candidate on the projections of mamba2-130m and 2.7b, as the autotuner times them.

python -m benchmarks.gpu_gemm [--formats bf16 bf16:int4 ...] [--tokens 1 64 ...]

The autotuner checks each candidate against the general kernel, and then times it in a CUDA graph on
weights that are not in L2. A star marks the heuristic's choice. Times are in microseconds.
"""

import argparse
import os
import tempfile
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from benchmarks.quick_export import nearest
from ssmrt.runtime import Session
from ssmrt.runtime.native.kernel_log import logging_kernels

SHAPES = [(3352, 768), (768, 1536), (10576, 2560), (2560, 5120)]  # (N, K)
FORMATS = ["fp32", "fp32:bf16", "bf16", "bf16:int8", "bf16:int4", "fp32:int4"]
DTYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def save_layer(path, n, k, dtype, weights):
    weight, casts = torch.randn(n, k) / k**0.5, []
    if weights in DTYPES:
        stored = weight.numpy().astype(DTYPES[weights])
        casts.append(helper.make_node("Cast", ["w"], ["wide"], to=onnx.TensorProto.FLOAT))
        node = helper.make_node("Gemm", ["x", "wide"], ["y"], transB=1)
    elif weights:
        stored = nearest(weight, int(weights.removeprefix("int"))).numpy()
        node = helper.make_node("QuantizedLinear", ["x", "w"], ["y"], domain="ai.ssmrt", features=n)
    else:
        stored = weight.numpy().astype(dtype)
        node = helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x = helper.make_tensor_value_info("x", element, ["m", k])
    y = helper.make_tensor_value_info("y", element, ["m", n])
    graph = helper.make_graph(
        [*casts, node], "layer", [x], [y], [numpy_helper.from_array(stored, "w")]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.ssmrt", 1)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)


def time_candidates(path, name, n, k, tokens):
    """Yields the tuned choice for each number of tokens."""
    dtype, _, weights = name.partition(":")
    save_layer(path, n, k, DTYPES[dtype], weights)
    x = torch.randn(max(tokens), k).numpy().astype(DTYPES[dtype])
    with Session(path, "ssmrt:cuda") as session:
        for m in tokens:
            with logging_kernels(tune=True) as log:
                session.run({"x": x[:m]})
            (choice,) = log.choices
            if wrong := [each.name for each in choice.candidates if each.wrong]:
                raise SystemExit(f"{choice.bucket}: {wrong} failed or gave a wrong result")
            yield choice


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[2**i for i in range(12)])
    options = parser.parse_args()
    wins, losses = Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"SSMRT_CACHE": folder, "SSMRT_TUNING": "on"}
        for name in options.formats:
            for n, k in SHAPES:
                for choice in time_candidates(Path(folder, "g.onnx"), name, n, k, options.tokens):
                    times = {c.name: c.nanoseconds for c in choice.candidates if c.nanoseconds}
                    ranked = sorted(times, key=times.get)
                    cells = (
                        f"{c}{'*' * (c == choice.heuristic)} {times[c] / 1e3:.1f}" for c in ranked
                    )
                    print(f"{choice.bucket}: {', '.join(cells)}", flush=True)
                    wins[ranked[0]] += 1
                    losses.append(times[choice.heuristic] / times[ranked[0]])
    print("fastest:", ", ".join(f"{name} {count}" for name, count in wins.most_common()))
    mean = np.exp(np.mean(np.log(losses)))
    print(f"the heuristic takes {mean:.3f}x the fastest's time, and at most {max(losses):.2f}x")


if __name__ == "__main__":
    main()
