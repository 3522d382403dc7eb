"""Whole bf16 models on a GPU through `Generator`, against mamba_ssm with CUDA graphs.

python -m benchmarks.gpu_models FOLDER [--models NAME[:int4]...] [--devices D...] [--no-peer]

FOLDER keeps the checkpoints, with random weights, and their exports between runs. Each of
`--devices` is timed in turn, so two settings of the provider can be compared in one run. Both sides
sample greedily and keep the scan's state in fp32. The peer is mamba-ssm, for Mamba-2 only.
"""

import argparse
import json
import sys
import time
import types
from pathlib import Path

import numpy as np
import torch

from benchmarks.shapes import write_checkpoint
from ssmrt.export import export_checkpoint
from ssmrt.runtime import Generator, Limits
from ssmrt.runtime.timing import time_generation

MODELS = ("mamba2-130m", "mamba2-2.7b", "mamba2-2.7b:int4", "mamba3-130m")
PROMPT, SHORT_PROMPT, STEPS, BATCHES, TOKENS = 2048, 8, 128, (1, 64), 256
TOLERANCE = 0.1  # relative, between two bf16 runs of a model with random weights


def prepare(folder, model):
    name, _, quantize = model.partition(":")
    checkpoint, export = folder / name / "checkpoint", folder / name / f"bf16{quantize}"
    if not checkpoint.exists():
        write_checkpoint(name, checkpoint, torch.bfloat16)
    if not (export / "model.onnx").exists():
        export_checkpoint(checkpoint, export, "bf16", quantize or None)
    return checkpoint, export


def time_ours(export, device, prompt, repeats):
    """The last logits of `prompt`, and seconds by case."""
    limits = Limits(max_sequences=max(BATCHES), cache_bytes=0)
    start = time.perf_counter()
    with Generator(export, device, limits=limits) as generator:
        logits = generator.logits(prompt.tolist())[-1]
        seconds = {"start-up": time.perf_counter() - start}

        def speed(**sizes):
            return time_generation(generator, **sizes, repeats=repeats, vocabulary=TOKENS)

        seconds["prefill"] = PROMPT / speed(prompt=PROMPT, generate=1, batch=1).prefill_tokens_per_s
        for batch in BATCHES:
            rate = speed(prompt=SHORT_PROMPT, generate=STEPS, batch=batch).decode_tokens_per_s
            seconds[f"decode {batch}"] = batch / rate
    return logits, seconds


def load_peer(checkpoint):
    sys.modules.setdefault("selective_scan_cuda", types.ModuleType("selective_scan_cuda"))
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    config = MambaConfig(**json.loads((checkpoint / "config.json").read_text()))
    model = MambaLMHeadModel(config, device="cuda", dtype=torch.bfloat16).eval()
    weights = torch.load(checkpoint / "pytorch_model.bin", weights_only=True)
    model.load_state_dict(weights | {"lm_head.weight": weights["backbone.embedding.weight"]})
    allocate = model.allocate_inference_cache

    def with_fp32_state(*arguments, **options):
        states = allocate(*arguments, **options)
        return {layer: (conv, ssm.float()) for layer, (conv, ssm) in states.items()}

    model.allocate_inference_cache = with_fp32_state
    return model


def time_peer(checkpoint, prompt, repeats):
    model = load_peer(checkpoint)

    def generating(batch, length, new):
        ids, times = torch.randint(TOKENS, (batch, length), device="cuda"), []
        for _ in range(1 + repeats):  # the first tunes Triton and captures the graph
            start = time.perf_counter()
            model.generate(ids, length + new, cg=True).cpu()
            times.append(time.perf_counter() - start)
        return min(times[1:])

    seconds = {"prefill": generating(1, PROMPT, 1)}
    for batch in BATCHES:
        model._decoding_cache = None  # its states have one batch size
        whole = generating(batch, SHORT_PROMPT, 1 + STEPS)
        seconds[f"decode {batch}"] = (whole - generating(batch, SHORT_PROMPT, 1)) / STEPS
    model._decoding_cache = None
    ids = torch.tensor(prompt[None], device="cuda")
    first = model.generate(ids, len(prompt) + 1, return_dict_in_generate=True, output_scores=True)
    return first.scores[0][0].float().cpu().numpy(), seconds


def report(model, results):
    (first, (expected, ours)), *_ = results.items()
    for name, (logits, seconds) in results.items():
        error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        if not error < TOLERANCE:
            raise SystemExit(f"{model}: the logits of {name} are {error:.1e} from those of {first}")
        cases = (f"{case} {1e6 * s:,.0f} us ({s / ours[case]:.2f}x)" for case, s in seconds.items())
        print(f"{model} on {name}: {', '.join(cases)}; error {error:.1e}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--devices", nargs="+", default=["ssmrt:cuda", "cuda"])
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    prompt = np.random.default_rng(0).integers(TOKENS, size=16)
    for model in options.models:
        checkpoint, export = prepare(options.folder, model)
        results = {d: time_ours(export, d, prompt, options.repeats) for d in options.devices}
        if model.startswith("mamba2") and ":" not in model and not options.no_peer:
            results["mamba_ssm"] = time_peer(checkpoint, prompt, options.repeats)
            torch.cuda.empty_cache()
        report(model, results)


if __name__ == "__main__":
    main()
