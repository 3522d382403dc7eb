"""The time and the anonymous memory of exporting a checkpoint, its self-check included (Linux).

python -m benchmarks.export_checkpoint mamba2-130m
python -m benchmarks.export_checkpoint mamba2-2.7b --stored fp16 --dtype bf16
"""

import argparse
import multiprocessing
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path

import torch

from benchmarks.shapes import SHAPES, write_checkpoint
from ssmrt.export import export_checkpoint

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(checkpoint, output, dtype):
    """Returns the report, and the seconds and peak memory beyond the imports of each stage."""
    floor, stages, current = anonymous_bytes(), {}, ["Reading"]
    done = threading.Event()

    def watch():
        last = time.monotonic()
        while not done.wait(0.01):
            seconds, peak = stages.get(current[0], (0, 0))
            now = time.monotonic()
            stages[current[0]] = (seconds + now - last, max(peak, anonymous_bytes() - floor))
            last = now

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    report = export_checkpoint(
        checkpoint, output, dtype, progress=lambda stage, _: current.__setitem__(0, stage)
    )
    done.set()
    watcher.join()
    return report, stages


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--stored", choices=TYPES, default="fp32", help="the checkpoint's type")
    parser.add_argument("--dtype", choices=TYPES, default="fp32", help="the export's type")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with multiprocessing.get_context("spawn").Pool(1) as other:  # keeps this heap clean
            other.apply(write_checkpoint, (options.shape, folder / "in", TYPES[options.stored]))
        report, stages = measure(folder / "in", folder / "out", options.dtype)
        started = time.monotonic()
        shutil.copyfile(folder / "out" / "model.onnx.data", folder / "copy")
        copying = time.monotonic() - started
    print(report)
    for stage, (seconds, peak) in stages.items():
        print(f"{stage:16} {seconds:6.1f} s {peak / 1e6:8.0f} MB")
    peak = max(peak for _, peak in stages.values())
    print(
        f"{report.seconds:.1f} s (copying the weights: {copying:.1f} s); "
        f"peak {peak / 1e6:.0f} MB, {peak / report.size:.2f}x the weights"
    )


if __name__ == "__main__":
    main()
