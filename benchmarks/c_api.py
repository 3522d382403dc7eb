"""Decoding from a C program, against Python's `Generator`.

python -m benchmarks.c_api FOLDER [--models NAME[:int8]...] [--device cpu|cuda] [--batches N...]

FOLDER keeps the checkpoints, with random weights, and their bf16 exports between runs.
"""

import argparse
import subprocess
import time
from pathlib import Path

from benchmarks.quick_export import prepare
from ssmrt.runtime import Generator, Limits, Sampling, include_path, library_path

PROMPT = 8


def build(folder):
    program, source = folder / "c_api_decode", Path(__file__).with_name("c_api_decode.c")
    links = [library_path(), f"-Wl,-rpath,{Path(library_path()).parent}"]
    subprocess.run(["cc", "-O2", f"-I{include_path()}", source, *links, "-o", program], check=True)
    return program


def in_c(process):
    print(file=process.stdin, flush=True)
    seconds, *tokens = process.stdout.readline().split()
    return float(seconds), list(map(int, tokens))


def in_python(generator, batch, tokens):
    """The clock starts once every prompt has been read, which can only favour Python."""
    greedy = Sampling(temperature=0, max_tokens=tokens, ignore_end_tokens=True)
    requests = [generator.submit(list(range(row, row + PROMPT)), greedy) for row in range(batch)]
    firsts = [list(next(request).token_ids) for request in requests]
    start = time.perf_counter()
    rests = [request.result().token_ids for request in requests]
    return time.perf_counter() - start, firsts[0] + rests[0]


def compare(program, export, options, batch):
    command = [program, export, options.device, options.threads, batch, options.tokens]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    limits = Limits(max_sequences=batch, cache_bytes=0, draft_tokens=0)
    with (
        subprocess.Popen(list(map(str, command)), **pipes) as process,
        Generator(export, options.device, options.threads, limits=limits) as generator,
    ):
        rounds = [
            (in_c(process), in_python(generator, batch, options.tokens))
            for _ in range(options.rounds)
        ]
    # In a batch, Python's prompts may share their steps otherwise, which changes the rounding.
    if batch == 1 and any(c[1] != python[1] for c, python in rounds):
        raise SystemExit(f"wrong result: C and Python draw different tokens from {export}")
    fastest = (min(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
    return [batch * (options.tokens - 1) / seconds for seconds in fastest]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=["mamba2-130m", "mamba2-130m:int8"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=33)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    program = build(options.folder)
    print("| Model | Sequences | C | Python | Ratio |\n|---|--:|--:|--:|--:|")
    for model in options.models:
        _, export = prepare(options.folder, model)
        for batch in options.batches:
            c, python = compare(program, export, options, batch)
            print(f"| {model} | {batch} | {c:.1f} | {python:.1f} | {c / python:.2f} |", flush=True)


if __name__ == "__main__":
    main()
