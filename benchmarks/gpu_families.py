"""The families of `family_shapes` on a GPU through `Generator`, against their floors.

python -m benchmarks.gpu_families FOLDER [--models NAME...] [--devices D...]

FOLDER keeps the exports between runs. The logits of the timed prefill, and of decoding after it,
are first checked against the model in PyTorch on the ops' references.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.family_shapes import FAMILIES, VOCABULARY, random_model
from benchmarks.gpu_timing import Card
from benchmarks.quick_export import DEVICE, prepare
from ssmrt.custom_ops.core.op import references_only
from ssmrt.models.experts import Experts
from ssmrt.runtime import Generator, Limits, Sampling
from ssmrt.runtime.tools.bench import time_generation

PROMPT, SHORT_PROMPT, BATCHES, CHECKED_STEPS = 2048, 8, (1, 64), 8
TOLERANCE = 0.05  # relative. A near tie in a router may go either way in bf16


@dataclass(frozen=True)
class Work:
    """What a step cannot avoid: the bytes that it moves, and its operations."""

    nbytes: float
    flops: float

    def floor(self, card):
        return max(self.nbytes / card.bytes_per_second, self.flops / card.flops)


@torch.inference_mode()
def run_reference(model, ids):
    """The logits of `ids`, and for each layer of experts those that each token chose."""
    chosen = {}

    def note_choices(layer, inputs, _):
        ranks = layer.router(inputs[0][0].float())
        if layer.score_bias is not None:
            ranks = ranks.sigmoid() + layer.score_bias
        chosen[layer] = ranks.topk(layer.config.top_k).indices

    layers = [module for module in model.modules() if isinstance(module, Experts)]
    hooks = [layer.register_forward_hook(note_choices) for layer in layers]
    with references_only():
        logits = model(torch.tensor([ids], device=DEVICE))[0].cpu().numpy()
    for hook in hooks:
        hook.remove()
    return logits, chosen


def work_of(model, chosen, tokens, sequences):
    """A step reads each weight that it uses once, and reads and writes each sequence's state.

    As in a step that gives every token's logits, the head counts and the embedding does not.
    """
    weights = list(model.parameters())
    unused = 0 if model.lm_head is None else model.embedding.numel()
    nbytes = sum(weight.nbytes for weight in weights) - 2 * unused
    multiplied = sum(weight.numel() for weight in weights) - unused
    for layer, choices in chosen.items():
        size = layer.w_in[0].numel() + layer.w_out[0].numel()
        nbytes -= 2 * size * (layer.config.count - choices[:tokens].unique().numel())
        multiplied -= size * (layer.config.count - layer.config.top_k)
    state = sum(4 * np.prod(spec.shape) for spec in model.state_specs() if not spec.paged)
    return Work(nbytes + 2 * sequences * state, 2 * tokens * multiplied)


def describe_routing(chosen):
    loads = [c.flatten().bincount(minlength=layer.config.count) for layer, c in chosen.items()]
    loads = torch.stack(loads).float()
    busiest = (loads.amax(1) / loads.mean(1)).mean()
    return f"{(loads > 0).float().mean():.0%} of experts used, the busiest {busiest:.1f}x the mean"


def check(generator, model):
    """Returns the routing of a prompt. Its tokens also stand for those of a batch."""
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=PROMPT).tolist()
    greedy = Sampling(max_tokens=CHECKED_STEPS, temperature=0, ignore_end_tokens=True)
    reply = generator.generate(prompt, greedy).token_ids
    expected, chosen = run_reference(model, prompt + reply)
    error = np.linalg.norm(generator.logits(prompt) - expected[:PROMPT])
    error /= np.linalg.norm(expected[:PROMPT])
    decoded = expected[PROMPT - 1 : -1]
    regret = (decoded.max(1) - decoded[range(len(reply)), reply]).max() / decoded.std()
    if not (error < TOLERANCE and regret < 4 * TOLERANCE):
        raise SystemExit(f"prefill is {error:.1e} from the reference, and decoding {regret:.1e}")
    return chosen


def time_cases(generator, steps, repeats):
    """Seconds for each (tokens, sequences) of a step."""

    def speed(**sizes):
        return time_generation(generator, **sizes, vocabulary=VOCABULARY)

    seconds = {}
    for batch in BATCHES:
        decode = speed(prompt=SHORT_PROMPT, generate=steps, batch=batch, repeats=repeats)
        seconds[batch, batch] = batch / decode.decode_tokens_per_s
    prefill = speed(prompt=PROMPT, generate=1, batch=1, repeats=4 * repeats)
    return seconds | {(PROMPT, 1): PROMPT / prefill.prefill_tokens_per_s}


def report(title, seconds, works, card):
    cells = []
    for (tokens, sequences), time in seconds.items():
        floor = works[tokens, sequences].floor(card)
        case = f"decode {tokens}" if tokens == sequences else f"prefill {tokens}"
        cells.append(f"{case} {1e6 * time:,.0f} us, floor {1e6 * floor:,.0f} ({floor / time:.0%})")
    print(f"{title}: {'; '.join(cells)}", flush=True)


def open_generator(export, device):
    return Generator(
        export, device, limits=Limits(max_sequences=max(BATCHES), cache_bytes=0, draft_tokens=0)
    )


def checked_works(name, generator):
    with torch.device(DEVICE):
        model = random_model(name).to(DEVICE)
    chosen = check(generator, model)
    if chosen:
        print(f"{name}: {describe_routing(chosen)}")
    cases = [*((batch, batch) for batch in BATCHES), (PROMPT, 1)]
    return {case: work_of(model, chosen, *case) for case in cases}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--devices", nargs="+", default=["cuda"])
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        card = Card.measure(with_peers=False, with_candidates=False)
    print(card)
    for name in options.models:
        _, export = prepare(options.folder, name)
        for device in options.devices:
            with open_generator(export, device) as generator:
                works = checked_works(name, generator)
                seconds = time_cases(generator, options.steps, options.repeats)
            report(f"{name} on {device}", seconds, works, card)


if __name__ == "__main__":
    main()
