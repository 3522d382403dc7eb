"""Whole vision models in fp16 on onnxruntime's CUDA provider, with our ops and without.

"portable" is our file without our library, and "stock" is the file that torch.onnx.export writes.
Exports are kept in --folder, so that a second run only times. It needs timm.
"""

import argparse
import copy
import statistics
import time
from collections import Counter
from functools import partial
from pathlib import Path

import onnxruntime as ort
import torch

from benchmarks.modules import from_timm
from ssmrt.custom_ops import references_only
from ssmrt.export import export
from ssmrt.models import VisionMamba
from ssmrt.runtime import library_path

# ConvNeXt's usual first layer scale, 1e-6, would hide its blocks from the check.
MODELS = {
    "convnext_tiny": partial(from_timm, "convnext_tiny", ls_init_value=0.3),
    "mobilenetv3_large_100": partial(from_timm, "mobilenetv3_large_100"),
    "vim_tiny": VisionMamba,
}
IMAGE = (3, 224, 224)
TOLERANCE = 5e-2
ROUNDS, SECONDS_PER_ROUND = 5, 0.04


def build(name):
    """Random weights, with batch norms that fit them: otherwise activations vanish in fp16."""
    torch.manual_seed(0)
    module = MODELS[name]()
    if norms := [m for m in module.modules() if isinstance(m, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = None
        module(torch.randn(8, *IMAGE))
    return module.eval().half()


def export_files(name, module, folder):
    """The files of each contender. torch.onnx.export cannot write a scan but by unrolling it."""
    ours, stock = folder / f"{name}.fp16.onnx", folder / f"{name}.fp16.stock.onnx"
    example = (torch.randn(2, *IMAGE).half(),)
    options = {"input_names": ["x"], "dynamic_shapes": ({0: "batch"},), "verbose": False}
    if not ours.exists():
        export(module, example, ours, verify=False, **options)
    if isinstance(module, VisionMamba):
        return {"ours": ours, "portable": ours}
    if not stock.exists():
        torch.onnx.export(module, example, stock, **options)
    return {"ours": ours, "portable": ours, "stock": stock}


def open_session(path, with_library):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if with_library:
        options.register_custom_ops_library(library_path())
    session = ort.InferenceSession(path, options, ["CUDAExecutionProvider"], enable_fallback=False)
    if "CUDAExecutionProvider" not in session.get_providers():
        raise SystemExit("onnxruntime's CUDA provider did not load")
    return session


def nodes_on(session, provider):
    parts = [p for p in session.get_provider_graph_assignment_info() if p.ep_name == provider]
    return dict(Counter(node.op_type for part in parts for node in part.get_nodes()).most_common())


def checked_run(session, x, expected):
    """A function that runs the model with its input and output on the GPU, and its error."""
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x.numpy(), "cuda"))
    binding.bind_output(session.get_outputs()[0].name, "cuda")
    run = partial(session.run_with_iobinding, binding)  # it returns when the GPU is done
    run()
    y = torch.from_numpy(binding.copy_outputs_to_cpu()[0])
    error = float((y - expected).norm() / expected.norm())
    if not error < TOLERANCE:
        raise SystemExit(f"the model is wrong: relative error {error:.1e}")
    return run, error


def median_seconds(runs):
    """The contenders take turns, so that a slow spell of the host falls on them all."""
    times = {label: [] for label in runs}
    for _ in range(ROUNDS):
        for label, run in runs.items():
            end = time.perf_counter() + SECONDS_PER_ROUND
            while (start := time.perf_counter()) < end:
                run()
                times[label].append(time.perf_counter() - start)
    return {label: statistics.median(spans) for label, spans in times.items()}


def compare(name, module, files):
    sessions = {label: open_session(path, label == "ours") for label, path in files.items()}
    for provider in ("CUDA", "CPU"):
        print(f"{name} on {provider}: {nodes_on(sessions['ours'], f'{provider}ExecutionProvider')}")
    wide = copy.deepcopy(module).float().cuda()
    for batch in (1, 64):
        x = torch.randn(batch, *IMAGE).half()
        with references_only():
            expected = wide(x.float().cuda()).cpu()
        runs, errors = {}, {}
        for label, session in sessions.items():
            runs[label], errors[label] = checked_run(session, x, expected)
        times = median_seconds(runs)
        parts = (
            f"{label} {1e3 * span:.2f} ms ({span / times['ours']:.2f}x), error {errors[label]:.1e}"
            for label, span in times.items()
        )
        print(f"{name}, batch {batch}: {'; '.join(parts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--export-only", action="store_true", help="need no GPU")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        module = build(name)
        files = export_files(name, module, options.folder)
        if not options.export_only:
            compare(name, module, files)


if __name__ == "__main__":
    main()
