"""Decoding in onnxruntime-genai against `Generator`, on the same exported folder.

python -m benchmarks.genai FOLDER [--models NAME...] [--precisions P...] [--threads N...]

FOLDER keeps the checkpoints and exports between runs. The weights of the shapes are random.
"""

import argparse
import json
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

from benchmarks.shapes import SHAPES, write_checkpoint
from ssmrt.export import export_checkpoint
from ssmrt.runtime import Generator, Limits, Sampling

STEPS = 64
TRAINED = {
    "demo": Path(__file__).parents[1] / "examples" / "checkpoint",
    "SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
MODELS = (*TRAINED, "mamba2-130m", "mamba3-130m")


def prepare(folder, precision):
    export, source = folder / precision, TRAINED.get(folder.name, folder / "checkpoint")
    if not (export / "model.onnx").exists():
        if folder.name in SHAPES and not source.exists():
            write_checkpoint(folder.name, source)
        quantize = None if precision == "fp32" else precision
        export_checkpoint(source, export, quantize=quantize, format="genai")
    return export


def run_ours(generator, prompt, count):
    sampling = Sampling(max_tokens=count, min_tokens=count, temperature=0)
    return generator.generate(prompt.tolist(), sampling).token_ids


def run_genai(model, prompt, count):
    length, parameters = len(prompt) + count, genai.GeneratorParams(model)
    parameters.set_search_options(max_length=length, min_length=length, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].tolist()


def compare(export, threads, prompt_length, repeats):
    """The rates of `Generator` and genai, from the best times of a reply and of its start."""
    config = genai.Config(str(export))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    prompt = np.random.default_rng(0).integers(32, 127, prompt_length, np.int32)
    limits, best = Limits(max_sequences=1, cache_bytes=0, draft_tokens=0), np.full((2, 2), np.inf)
    with Generator(export, "cpu", threads, limits=limits) as generator:
        runs = [partial(run_ours, generator), partial(run_genai, genai.Model(config))]
        expected, actual = (run(prompt, STEPS + 1) for run in runs)
        assert actual == expected, "genai's tokens are not Generator's"
        for _, is_whole, side in product(range(repeats), (0, 1), (0, 1)):
            start = time.perf_counter()
            runs[side](prompt, 1 + STEPS * is_whole)
            best[is_whole, side] = min(best[is_whole, side], time.perf_counter() - start)
    return STEPS / (best[1] - best[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="*", default=MODELS, choices=(*TRAINED, *SHAPES))
    parser.add_argument("--precisions", nargs="*", default=("fp32", "int8"))
    parser.add_argument("--threads", nargs="*", type=int, default=(1, 2))
    parser.add_argument("--prompt", type=int, default=32, help="its length in tokens")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Model | Weights | Threads | `Generator` | genai | Ratio |\n|---|---|--:|--:|--:|--:|")
    for name in options.models:
        for precision in options.precisions:
            export = prepare(options.folder / name, precision)
            for threads in options.threads:
                ours, theirs = compare(export, threads, options.prompt, options.repeats)
                cells = (name, precision, threads, f"{ours:.0f}", f"{theirs:.0f}")
                print("|", " | ".join(map(str, cells)), f"| {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
