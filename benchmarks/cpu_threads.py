"""How exported language models scale with threads, through `Generator`.

python -m benchmarks.cpu_threads EXPORT... [--threads N...] [--products]

With --products, it also gives the prefill rate of a model that did only its layers' products,
at the speed of torch's bf16 `linear` on the largest of them.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from ssmrt.runtime import Generator, Limits
from ssmrt.runtime.native.library import describe_library
from ssmrt.runtime.tools.bench import time_generation

PROMPT, STEPS, TOKENS = 512, 32, 256
TOLERANCE = 5e-2  # threads change the order of sums, and so which way 8-bit activations round


def products_alone(export, threads, repeats):
    """Tokens a second. The export must not be quantised."""
    graph = ir.load(Path(export, "model.onnx")).graph
    *layers, _head = (node.inputs[1].shape.numpy() for node in graph if node.op_type == "Gemm")
    weight = torch.randn(max(layers, key=np.prod)).bfloat16()
    x, times = torch.randn(PROMPT, weight.shape[1]).bfloat16(), []
    torch.set_num_threads(threads)
    for _ in range(repeats * len(layers)):
        start = time.perf_counter()
        torch.nn.functional.linear(x, weight)
        times.append(time.perf_counter() - start)
    time.sleep(0.2)  # its threads stop spinning
    return PROMPT * weight.numel() / sum(map(np.prod, layers)) / min(times)


def time_export(export, threads, repeats):
    limits = Limits(cache_bytes=0, draft_tokens=0)
    with Generator(export, "cpu", threads, limits=limits) as generator:
        sizes = {"prompt": PROMPT, "batch": 1, "vocabulary": TOKENS}
        prefill = time_generation(generator, **sizes, generate=1, repeats=repeats)
        decode = time_generation(generator, **sizes | {"prompt": 8}, generate=STEPS, repeats=2)
        logits = generator.logits(list(range(48)))
    return logits, prefill.prefill_tokens_per_s, decode.decode_tokens_per_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", nargs="+")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--products", action="store_true", help="of the first export")
    options = parser.parse_args()
    print(describe_library().simd)
    expected = {}
    for threads in options.threads:
        if options.products:
            peer = products_alone(options.exports[0], threads, options.repeats)
            print(f"torch's bf16 products alone, {threads} threads: {peer:.0f} tokens/s")
        for export in options.exports:
            logits, prefill, decode = time_export(export, threads, options.repeats)
            first = expected.setdefault(export, logits)
            error = np.linalg.norm(logits - first) / np.linalg.norm(first)
            if not error < TOLERANCE:
                raise SystemExit(f"{export}: {threads} threads are off by {error:.1e}")
            share = f" ({prefill / peer:.0%})" if options.products else ""
            print(
                f"{export}, {threads} threads: prefill {prefill:.0f}{share}, "
                f"decode {decode:.0f} tokens/s; error {error:.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
