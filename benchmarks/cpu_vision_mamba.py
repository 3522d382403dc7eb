"""Four-direction vision Mambas in fp32 on the CPU, against another installation of ssmrt.

Each installation exports the model itself and runs it through `Session`, in a process of its own.
PFVM is the super-resolution model of team 34 in NTIRE 2025's efficiency challenge. It needs timm,
and the authors' code and weights.
"""

import argparse
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from ssmrt.runtime import Session

SIDES = {"pfvm": 128, "vmamba_tiny": 224, "vanilla_vmamba_tiny": 224}
ROUNDS, SECONDS_PER_TURN = 3, 0.2


def export_model(name, options, path):
    """Writes the file, and beside it an image and PyTorch's result for it."""
    import torch
    from safetensors.torch import load_file

    from benchmarks import vmamba
    from ssmrt.export import export, stand_ins

    torch.manual_seed(0)
    free = {0: "batch"}
    if name == "pfvm":
        with stand_ins():
            module = runpy.run_path(str(options.pfvm_code))["ParameterFreeVisionMamba"]()
        module.load_state_dict(load_file(options.pfvm_weights))
        free |= {2: "height", 3: "width"}
    else:
        module = getattr(vmamba, name)()
    image = torch.rand(1, 3, SIDES[name], SIDES[name])
    with torch.no_grad():
        np.savez(path.with_suffix(".npz"), x=image, y=module.eval()(image))
    arguments = {"input_names": ["x"], "dynamic_shapes": (free,), "verify": False}
    export(module, (image.repeat(2, 1, 1, 1),), path, verbose=False, **arguments)


def serve(name, options):
    """Checks the model. Then, for each line of input, prints the best time of some runs."""
    path = options.folder / f"{name}.{options.serve}.onnx"
    if not path.exists():
        export_model(name, options, path)
    example = dict(np.load(path.with_suffix(".npz")))
    session = Session(path, device="cpu", threads=options.threads)
    (y,) = session.run({"x": example["x"]}).values()
    error = np.linalg.norm(y - example["y"]) / np.linalg.norm(example["y"])
    if not error < 1e-4:
        raise SystemExit(f"{path} is wrong: relative error {error:.1e}")
    print("ready", flush=True)
    for _ in sys.stdin:
        spans, end = [], time.perf_counter() + SECONDS_PER_TURN
        while (start := time.perf_counter()) < end:
            session.run({"x": example["x"]})
            spans.append(time.perf_counter() - start)
        time.sleep(0.1)  # its threads stop spinning
        print(min(spans), flush=True)


def compare(name, pythons):
    """The installations take turns, so that a slow spell of the host falls on both."""
    workers = {}
    for label, python in pythons.items():
        command = [python, "-m", __spec__.name, *sys.argv[1:], "--only", name, "--serve", label]
        workers[label] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        if workers[label].stdout.readline() != "ready\n":
            raise SystemExit(f"{python} could not run {name}")
    spans = {label: [] for label in workers}
    for _ in range(ROUNDS):
        for label, worker in workers.items():
            print(file=worker.stdin)
            spans[label].append(float(worker.stdout.readline()))
    for worker in workers.values():
        worker.communicate()
    best = {label: min(each) for label, each in spans.items()}
    parts = (
        f"{label} {1e3 * span:.1f} ms ({span / best['ours']:.2f}x)" for label, span in best.items()
    )
    print(f"{name}, {SIDES[name]} x {SIDES[name]}: {'; '.join(parts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON", help="the other installation's interpreter")
    parser.add_argument("--only", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1))
    parser.add_argument("--pfvm-code", type=Path, help="team34_PFVM.py")
    parser.add_argument("--pfvm-weights", type=Path, help="its state dict, as safetensors")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.serve:
        serve(options.only[0], options)
        return
    for name in options.only:
        if name == "pfvm" and not (options.pfvm_code and options.pfvm_weights):
            print("pfvm: skipped without --pfvm-code and --pfvm-weights")
            continue
        compare(name, {"ours": sys.executable} | ({"peer": options.peer} if options.peer else {}))


if __name__ == "__main__":
    main()
