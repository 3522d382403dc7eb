"""What an exported language model costs on the CPU besides its speed.

python -m benchmarks.cpu_footprint EXPORT [--only opening|long_prompt|denormals]

Linux only. `denormals` needs an fp32 export, and room for a copy of it.
"""

import argparse
import re
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch

from benchmarks.cpu_timing import pin_threads
from ssmrt.runtime import Generator, Limits, Sampling

THREADS = 2
ONE_SEQUENCE = Limits(max_sequences=1, cache_bytes=0, draft_tokens=0)


def megabytes(kind="RssAnon"):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{kind}:\s+(\d+)", status)[1]) * 1024 / 1e6


def seconds_for(generator, prompt_length, new_tokens=1):
    prompt = np.random.default_rng(0).integers(256, size=prompt_length).tolist()
    sampling = Sampling(max_tokens=new_tokens, temperature=0, ignore_end_tokens=True)
    pin_threads()
    start = time.perf_counter()
    assert len(generator.generate(prompt, sampling).token_ids) == new_tokens
    return time.perf_counter() - start


def opening(export):
    size = (export / "model.onnx.data").stat().st_size / 1e6
    for device in ("cpu", "cpu:nodes"):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start, cpu_start = megabytes("VmRSS"), time.perf_counter(), time.process_time()
        with Generator(export, device, THREADS, limits=ONE_SEQUENCE) as generator:
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
            peak = megabytes("VmHWM") - before
            seconds_for(generator, 512, 8)
            held = megabytes("VmRSS") - before
        del generator
        print(
            f"{device}: opens in {seconds:.2f} s ({cpu_seconds:.2f} s of CPU time) with a peak of "
            f"{peak:.0f} MB; then holds {held:.0f} MB, state included, for a file of {size:.0f} MB"
        )


def long_prompt(export):
    with Generator(export, "cpu", THREADS, limits=ONE_SEQUENCE) as generator:
        seconds_for(generator, 512)
        for length in (5_000, 50_000):
            each = 1e6 * seconds_for(generator, length) / length
            print(f"{length} tokens: {each:.0f} us each, {megabytes():.0f} MB in use")


def denormals(export):
    """Every seventh weight is denormal. An even step would pair them with inputs that are 0."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(export, Path(scratch) / "export")
        weights = np.memmap(copy / "model.onnx.data", np.uint32, "r+")
        weights[::7] = 0x10000  # 9e-41, as bits: a conversion might flush it
        weights.flush()
        model = onnx.load(copy / "model.onnx", load_external_data=False)
        kept = {e.key: e.value for e in model.metadata_props if e.key != "ssmrt.checksums"}
        onnx.helper.set_model_props(model, kept)
        (copy / "model.onnx").write_bytes(model.SerializeToString())
        for name, folder in (("ordinary", export), ("denormal", copy)):
            with Generator(folder, "cpu", THREADS, limits=ONE_SEQUENCE) as generator:
                seconds = min(seconds_for(generator, 4, 2) for _ in range(2))
            print(f"{name} weights: {1e3 * seconds:.0f} ms for 4 + 2 tokens")


def main():
    parts = {part.__name__: part for part in (opening, long_prompt, denormals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    for name in options.only:
        parts[name](options.export)


if __name__ == "__main__":
    main()
