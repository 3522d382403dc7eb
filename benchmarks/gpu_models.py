"""Whole bf16 models on a GPU through `Generator`, against mamba_ssm with CUDA graphs.

python -m benchmarks.gpu_models FOLDER [--models NAME[:int4]...] [--devices D...] [--no-peer]

FOLDER keeps the checkpoints, with random weights, and their exports between runs. Each of
`--devices` is timed in turn, so two settings of the provider can be compared in one run. Both sides
sample greedily, and are timed with the scan's state in each type. The peer is for Mamba-2 only.
"""

import argparse
import json
import operator
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from benchmarks.gpu_timing import Card
from benchmarks.quick_export import prepare
from ssmrt.runtime import Generator, Limits, Sampling
from ssmrt.runtime.tools.bench import time_generation

MODELS = (
    "mamba2-130m",
    "mamba2-2.7b",
    "mamba2-2.7b:int4",
    "mamba3-130m",
    "hybrid-130m",
    "qwen3.5-0.8b",
    "lfm2-350m",
)
PROMPT, SHORT_PROMPT, BATCHES, TOKENS = 2048, 8, (1, 8, 64), 256
PROMPT_REPEATS = 30
TOLERANCE = 0.1  # relative, between two bf16 runs of a model with random weights
FIRST_TOKEN = """
import sys
from ssmrt.runtime import Generator, Sampling
print(Generator(sys.argv[1], "cuda").generate([1, 2, 3], Sampling(max_tokens=1)), flush=True)
"""
STATES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def time_ours(export, device, state, prompt, steps, repeats):
    """The last logits of `prompt`, and seconds by case."""
    limits = Limits(max_sequences=max(BATCHES), cache_bytes=0, draft_tokens=0, state_dtype=state)
    with Generator(export, device, limits=limits) as generator:

        def speed(repeats=repeats, **sizes):
            return time_generation(generator, **sizes, repeats=repeats, vocabulary=TOKENS)

        def prefill(length, repeats):
            return length / speed(repeats, prompt=length, generate=1, batch=1).prefill_tokens_per_s

        # The first two prompts of a length are launched, and the rest replayed.
        seconds = {
            "prefill": prefill(PROMPT, PROMPT_REPEATS),
            "new length": min(prefill(PROMPT - 1 - less, 1) for less in range(8)),
        }
        for batch in BATCHES:
            rate = speed(prompt=SHORT_PROMPT, generate=steps, batch=batch).decode_tokens_per_s
            seconds[f"decode {batch}"] = batch / rate
        # Decoding must choose what reading the same tokens at once finds likeliest, or nearly.
        greedy = Sampling(max_tokens=8, temperature=0, ignore_end_tokens=True)
        reply = generator.generate(prompt.tolist(), greedy).token_ids
        logits = generator.logits(prompt.tolist() + reply)[len(prompt) - 1 : -1]
    assert (logits.max(1) - logits[range(len(reply)), reply] < 3 * TOLERANCE * logits.std()).all()
    return logits[0], seconds


def time_to_first_token(export):
    """Of a new process, from before Python starts."""
    command = [sys.executable, "-c", FIRST_TOKEN, export]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return time.perf_counter() - start


def load_peer(checkpoint, state):
    sys.modules.setdefault("selective_scan_cuda", types.ModuleType("selective_scan_cuda"))
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    config = MambaConfig(**json.loads((checkpoint / "config.json").read_text()))
    model = MambaLMHeadModel(config, device="cuda", dtype=torch.bfloat16).eval()
    weights = torch.load(checkpoint / "pytorch_model.bin", weights_only=True, mmap=True)
    model.load_state_dict(weights | {"lm_head.weight": weights["backbone.embedding.weight"]})
    allocate = model.allocate_inference_cache

    def with_state(*arguments, **options):
        states = allocate(*arguments, **options)
        return {layer: (conv, ssm.to(STATES[state])) for layer, (conv, ssm) in states.items()}

    model.allocate_inference_cache = with_state
    return model


@torch.inference_mode()
def time_peers_prefill(model):
    """From a CUDA graph. `generate` captures only decoding, and Python would bound this."""
    from mamba_ssm.utils.generation import InferenceParams

    ids = torch.randint(TOKENS, (1, PROMPT))
    given, states = ids.cuda(), model.allocate_inference_cache(1, PROMPT + 1)
    parameters = InferenceParams(PROMPT + 1, 1, key_value_memory_dict=states)

    def read():
        return model(given, inference_params=parameters, num_last_tokens=1).logits.argmax(-1)

    expected, graph, times = read().item(), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        token = read()
    for _ in range(PROMPT_REPEATS):
        start = time.perf_counter()
        given.copy_(ids)
        graph.replay()
        assert token.item() == expected
        times.append(time.perf_counter() - start)
    return min(times)


def time_peer(checkpoint, state, prompt, steps, repeats):
    model = load_peer(checkpoint, state)

    def generating(batch, length, new):
        ids, times = torch.randint(TOKENS, (batch, length), device="cuda"), []
        for _ in range(1 + repeats):  # the first tunes Triton and captures the graph
            start = time.perf_counter()
            model.generate(ids, length + new, cg=True).cpu()
            times.append(time.perf_counter() - start)
        return min(times[1:])

    seconds = {"prefill": time_peers_prefill(model)}
    for batch in BATCHES:
        model._decoding_cache = None  # its states have one batch size
        whole = generating(batch, SHORT_PROMPT, 1 + steps)
        seconds[f"decode {batch}"] = (whole - generating(batch, SHORT_PROMPT, 1)) / steps
    model._decoding_cache = None
    ids = torch.tensor(prompt[None], device="cuda")
    first = model.generate(ids, len(prompt) + 1, return_dict_in_generate=True, output_scores=True)
    return first.scores[0][0].float().cpu().numpy(), seconds


def report_floors(model, export, seconds, card):
    """A decode step reads every weight once. A prefill multiplies by all but the embedding."""
    size_of = operator.attrgetter("size")
    graph = ir.load(export / "model.onnx").graph
    weights = sorted((value.const_value for value in graph.initializers.values()), key=size_of)
    floors = {
        "decode 1": sum(weight.nbytes for weight in weights) / card.bytes_per_second,
        "prefill": 2 * PROMPT * sum(map(size_of, weights[:-1])) / card.flops,
    }
    shares = (f"{case} {1e6 * s:,.0f} us ({s / seconds[case]:.0%})" for case, s in floors.items())
    print(f"{model} floors: {', '.join(shares)}", flush=True)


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
    parser.add_argument("--devices", nargs="+", default=["cuda"])
    parser.add_argument("--states", nargs="+", choices=STATES, default=STATES)
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    prompt = np.random.default_rng(0).integers(TOKENS, size=16)
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        card = Card.measure(with_peers=False, with_candidates=False)
    print(card)
    for model in options.models:
        checkpoint, export = prepare(options.folder, model)
        print(f"{model}: first token after {time_to_first_token(export):.2f} s", flush=True)
        for state in options.states:
            if state != "fp32" and not model.startswith(("mamba2", "hybrid")):
                continue
            case = state, prompt, options.steps, options.repeats
            results = {device: time_ours(export, device, *case) for device in options.devices}
            if model.startswith("mamba2") and ":" not in model and not options.no_peer:
                results["mamba_ssm"] = time_peer(checkpoint, *case)
                torch.cuda.empty_cache()
            report(f"{model}, {state} state,", results)
            if ":" not in model:
                report_floors(
                    f"{model}, {state} state,", export, results[options.devices[0]][1], card
                )


if __name__ == "__main__":
    main()
