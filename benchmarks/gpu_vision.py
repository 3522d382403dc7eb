"""Whole vision models and a text encoder on a GPU, against torch.compile with a CUDA graph.

Both sides have their inputs and outputs on the GPU, and a time runs from the call to the finished
result. Exports are kept in --folder, so that a second run only times. It needs timm and
transformers.
"""

import argparse
import copy
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks.modules import MiniLM, from_timm
from benchmarks.vmamba import vmamba_tiny
from ssmrt.custom_ops import references_only
from ssmrt.export import export
from ssmrt.models import VisionMamba
from ssmrt.runtime import Session

IMAGE, TOKENS = (3, 224, 224), 128
TYPES = {"fp16": torch.float16, "fp32": torch.float32}
TOLERANCES = {torch.float16: 5e-2, torch.float32: 1e-4}
ROUNDS, SECONDS_PER_ROUND = 5, 0.02


# ConvNeXt's usual first layer scale, 1e-6, would hide its blocks from the check.
MODELS = {
    "convnext_tiny": partial(from_timm, "convnext_tiny", ls_init_value=0.3),
    "mobilenetv3_large_100": partial(from_timm, "mobilenetv3_large_100"),
    "vit_small_patch16_224": partial(from_timm, "vit_small_patch16_224"),
    "minilm": MiniLM,
    "vim_tiny": VisionMamba,
    "vmamba_tiny": vmamba_tiny,
}


def build(name, dtype):
    """Random weights, with batch norms that fit them: otherwise activations vanish in fp16."""
    torch.manual_seed(0)
    module = MODELS[name]()
    if norms := [m for m in module.modules() if isinstance(m, nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = None
        module(torch.randn(8, *IMAGE))
    return module.eval().to(dtype)


def make_inputs(module, batch, dtype, device):
    """Images, or texts of which up to half is padding."""
    if not isinstance(module, MiniLM):
        return {"x": torch.randn(batch, *IMAGE, dtype=dtype, device=device)}
    lengths = torch.randint(TOKENS // 2, TOKENS, (batch, 1), device=device)
    return {
        "input_ids": torch.randint(30000, (batch, TOKENS), device=device),
        "attention_mask": (torch.arange(TOKENS, device=device) < lengths).long(),
    }


def export_file(module, dtype, path):
    if path.exists():
        return
    example = make_inputs(module, 2, dtype, "cpu")
    free = {0: "batch", 1: "length"} if isinstance(module, MiniLM) else {0: "batch"}
    options = {"input_names": list(example), "dynamic_shapes": (free,) * len(example)}
    export(module, tuple(example.values()), path, verify=False, verbose=False, **options)


def session_run(session, inputs):
    """A function that runs the model, and one that also returns its result as a tensor."""
    run = partial(session.run, inputs)  # it returns when the GPU is done
    return run, lambda: torch.from_dlpack(next(iter(run().values())))


def compiled_run(module, inputs):
    """The same for torch.compile, with the channels last, as a replay of one CUDA graph."""
    layout = torch.channels_last
    compiled = torch.compile(copy.deepcopy(module).cuda().to(memory_format=layout), dynamic=False)
    arguments = [x.to(memory_format=layout) if x.ndim == 4 else x for x in inputs.values()]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):
            compiled(*arguments)
    with torch.cuda.graph(graph, stream=stream):
        y = compiled(*arguments)

    def run(kept=(compiled, arguments)):
        graph.replay()
        torch.cuda.synchronize()
        return y

    return run, run


def checked_runs(module, dtype, batch, sessions, with_peer):
    """Each contender's function and its error against fp32, once it is right and warm."""
    inputs = make_inputs(module, batch, dtype, "cuda")
    wide = [x.float() if x.is_floating_point() else x for x in inputs.values()]
    with references_only(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = copy.deepcopy(module).float().cuda()(*wide)
    contenders = {label: session_run(session, inputs) for label, session in sessions.items()}
    if with_peer:
        contenders["torch.compile"] = compiled_run(module, inputs)
    runs = {}
    for label, (run, result) in contenders.items():
        for _ in range(4):  # so that the result comes from a captured graph
            run()
        error = float((result() - expected).norm() / expected.norm())
        if not error < TOLERANCES[dtype]:
            raise SystemExit(f"{label} is wrong: relative error {error:.1e}")
        runs[label] = run, error
    return runs


def report(title, runs):
    """The contenders take turns, so that a slow spell of the host falls on them all."""
    spans = {label: [] for label in runs}
    for _ in range(ROUNDS):
        for label, (run, _) in runs.items():
            end = time.perf_counter() + SECONDS_PER_ROUND
            while (start := time.perf_counter()) < end:
                run()
                spans[label].append(time.perf_counter() - start)
    times = {label: statistics.median(each) for label, each in spans.items()}
    ours = next(iter(times.values()))
    parts = (
        f"{label} {1e3 * span:.3f} ms ({span / ours:.2f}x), error {runs[label][1]:.1e}"
        for label, span in times.items()
    )
    print(f"{title}: {'; '.join(parts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--dtype", choices=list(TYPES), default="fp16")
    parser.add_argument("--devices", nargs="+", default=["cuda"], help="such as cuda:nodes")
    parser.add_argument("--no-peer", action="store_true", help="leave torch.compile out")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--export-only", action="store_true", help="need no GPU")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    options.folder.mkdir(parents=True, exist_ok=True)
    dtype = TYPES[options.dtype]
    for name in options.only:
        module, path = build(name, dtype), options.folder / f"{name}.{options.dtype}.onnx"
        export_file(module, dtype, path)
        if options.export_only:
            continue
        sessions = {device: Session(path, device) for device in options.devices}
        for batch in options.batches:
            runs = checked_runs(module, dtype, batch, sessions, not options.no_peer)
            report(f"{name}, batch {batch}", runs)


if __name__ == "__main__":
    main()
