"""Whole models on the CPU through `Generator`, against llama.cpp and onnxruntime-genai.

python -m benchmarks.cpu_models FOLDER [--models NAME...] [--precisions P...] [--chart FILE.svg]

FOLDER keeps the checkpoints and their conversions between runs. All weights are random but
SmolLM2's, which are downloaded. The peers need onnxruntime-genai, `gguf` and a native build:
CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
The chart needs matplotlib.
"""

import argparse
import functools
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from benchmarks.cpu_timing import Machine, pin_threads
from benchmarks.genai_peer import GenaiPeer, build_for_genai
from benchmarks.gguf_conversion import write_gguf
from benchmarks.llama_peer import LlamaPeer, quantize_gguf
from benchmarks.shapes import SHAPES, write_checkpoint
from ssmrt.export import export_checkpoint
from ssmrt.runtime import Generator, Limits, Sampling
from ssmrt.runtime.native.library import describe_library

PROMPT, STEPS, TOKENS = 512, 32, 40000
IN_GENAI = ("qwen3.5-0.8b", "lfm2-350m")
WITH_PEER = ("mamba2-130m", "mamba-130m", *IN_GENAI)
MODELS = (*WITH_PEER, "mamba3-130m", "granite-4.0-h-350m", "SmolLM2-135M-Instruct")
# Relative error of the logits against fp32. Random weights suffer more from rounding than trained.
TOLERANCES = {"fp32": 2e-3, "int8": 0.1, "int4": 0.9}


@dataclass(frozen=True)
class Speed:
    prefill: float
    decode: float


def write_hybrid(folder):
    from transformers import GraniteMoeHybridConfig, GraniteMoeHybridForCausalLM

    config = GraniteMoeHybridConfig(
        vocab_size=100352,
        hidden_size=768,
        num_hidden_layers=32,
        layer_types=["attention" if i % 8 == 5 else "mamba" for i in range(32)],
        num_attention_heads=12,
        num_key_value_heads=4,
        attention_multiplier=1 / 64,
        shared_intermediate_size=2048,
        num_local_experts=0,
        mamba_n_heads=48,
        mamba_d_head=32,
        mamba_d_state=128,
        tie_word_embeddings=True,
    )
    GraniteMoeHybridForCausalLM(config).save_pretrained(folder)


def find_checkpoint(folder):
    checkpoint = folder / "checkpoint"
    if folder.name.startswith("SmolLM2"):
        return f"HuggingFaceTB/{folder.name}"
    if checkpoint.exists():
        return checkpoint
    if folder.name in SHAPES:
        write_checkpoint(folder.name, checkpoint)
    else:
        write_hybrid(checkpoint)
    return checkpoint


def prepare(folder, precision):
    """Returns the export, and llama.cpp's file or None."""
    checkpoint, export = find_checkpoint(folder), folder / precision
    if not (export / "model.onnx").exists():
        export_checkpoint(checkpoint, export, quantize=None if precision == "fp32" else precision)
    if folder.name not in WITH_PEER:
        return export, None
    wide, gguf = folder / "fp32.gguf", folder / f"{precision}.gguf"
    if not wide.exists():
        write_gguf(checkpoint, wide)
    if not gguf.exists():
        quantize_gguf(wide, gguf, precision)
    return export, gguf


def time_ours(generator, prompt):
    sampling = Sampling(max_tokens=STEPS + 1, temperature=0, ignore_end_tokens=True)
    start = time.perf_counter()
    with generator.submit(prompt.tolist(), sampling) as request:
        next(request)
        first = time.perf_counter()
        request.result()
        return Speed(PROMPT / (first - start), STEPS / (time.perf_counter() - first))


def time_peer(peer, prompt):
    start = time.perf_counter()
    _, decoding = peer.generate(prompt[None], STEPS, TOKENS)
    return Speed(PROMPT / (time.perf_counter() - start - decoding), STEPS / decoding)


def compare(folder, precision, threads, repeats):
    """The best speeds of ours and of any peers, on the same weights."""
    export, gguf = prepare(folder, precision)
    prompt = np.random.default_rng(0).integers(TOKENS, size=PROMPT)
    with Generator(prepare(folder, "fp32")[0], "cpu", 1) as exact:
        expected = exact.logits(prompt[:16].tolist())[-1]

    with Generator(
        export, "cpu", threads, limits=Limits(cache_bytes=0, draft_tokens=0)
    ) as generator:
        runs = {"ours": lambda: time_ours(generator, prompt)}
        pin_threads()
        logits = {"ours": generator.logits(prompt[:16].tolist())[-1]}
        peers = {"llama.cpp": LlamaPeer(gguf, 1, threads)} if gguf else {}
        if folder.name in IN_GENAI:
            peers["genai"] = GenaiPeer(build_for_genai(folder, precision), threads)
        for name, peer in peers.items():
            runs[name] = functools.partial(time_peer, peer, prompt)
            logits[name] = peer.logits(prompt[:16])
        for name, actual in logits.items():
            error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            print(f"{folder.name} {precision} logits: {name} is {error:.1e} from fp32")
            if not error < TOLERANCES[precision]:
                raise SystemExit(f"{name}: the logits are off by {error:.1e}")

        pin_threads()
        passes = {name: [] for name in runs}
        for _ in range(repeats):
            for name, run in runs.items():
                time.sleep(0.2)  # the other's threads stop spinning
                passes[name].append(run())
    return {
        name: Speed(max(s.prefill for s in speeds), max(s.decode for s in speeds))
        for name, speeds in passes.items()
    }


def floor(machine, folder, precision):
    """The layers' products at the fp32 rate, and one reading of the file for each new token."""
    graph = ir.load(folder / "fp32" / "model.onnx").graph
    weights = [value.const_value for value in graph.initializers.values()]
    in_layers = sum(weight.size for weight in weights if max(weight.shape, default=0) < TOKENS)
    nbytes = (folder / precision / "model.onnx.data").stat().st_size
    return Speed(machine.flops / (2 * in_layers), machine.bytes_per_second / nbytes)


def draw(results, path):
    import matplotlib.pyplot as plt

    rows = {title: speeds for title, speeds in results.items() if "llama.cpp" in speeds}
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, phase in zip(panels, ("prefill", "decode"), strict=True):
        for shift, name, label in ((-0.2, "ours", "ssmrt"), (0.2, "llama.cpp", "llama.cpp")):
            rates = [getattr(speeds[name], phase) for speeds in rows.values()]
            colour = "#1f6feb" if name == "ours" else "#a0a7b0"
            bars = panel.barh(np.arange(len(rows)) + shift, rates, 0.4, label=label, color=colour)
            panel.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        panel.set(title=f"{phase}, tokens/s", yticks=range(len(rows)), yticklabels=list(rows))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.ones(1 << 20).exp()  # starts the OpenMP threads that llama.cpp shares, so they get pinned
    machine = Machine.measure()
    print(
        f"{describe_library().simd}, {options.threads} threads; "
        f"{machine.flops / 1e9:.0f} GFLOP/s, {machine.bytes_per_second / 1e9:.1f} GB/s"
    )

    results = {}
    for model in options.models:
        for precision in options.precisions:
            folder, title = options.folder / model, f"{model} {precision}"
            speeds = results[title] = compare(folder, precision, options.threads, options.repeats)
            speeds["floor"] = floor(machine, folder, precision)
            for phase in ("prefill", "decode"):
                rates = {name: getattr(speed, phase) for name, speed in speeds.items()}
                others = (
                    f"{name} {rate:.0f} ({rates['ours'] / rate:.2f}x)"
                    for name, rate in list(rates.items())[1:]
                )
                print(f"{title} {phase}: ours {rates['ours']:.0f},", ", ".join(others), flush=True)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
