"""How exported language models scale with threads, through `Generator`.

python -m benchmarks.cpu_threads EXPORT... [--threads N...]
"""

import argparse

import numpy as np

from ssmrt.runtime import Generator, Limits
from ssmrt.runtime.native.library import describe_library
from ssmrt.runtime.tools.bench import time_generation

PROMPT, STEPS, TOKENS = 512, 32, 256
TOLERANCE = 5e-2  # threads change the order of sums, and so which way 8-bit activations round


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", nargs="+")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sizes = {"prompt": PROMPT, "generate": STEPS, "batch": 1, "vocabulary": TOKENS}
    print(describe_library().simd)
    for export in options.exports:
        expected = None
        for threads in options.threads:
            with Generator(
                export, "cpu", threads, limits=Limits(cache_bytes=0, draft_tokens=0)
            ) as generator:
                logits = generator.logits(list(range(48)))
                expected = logits if expected is None else expected
                error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
                if not error < TOLERANCE:
                    raise SystemExit(f"{export}: {threads} threads are off by {error:.1e}")
                speed = time_generation(generator, **sizes, repeats=options.repeats)
            print(
                f"{export}, {threads} threads: prefill {speed.prefill_tokens_per_s:.0f}, "
                f"decode {speed.decode_tokens_per_s:.0f} tokens/s; error {error:.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
