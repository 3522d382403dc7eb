"""Trains a byte-level language model on a folder of text, and exports it.

python examples/train.py TEXT_FOLDER -o out/trained

Run the same command again to resume after an interruption.
"""

import argparse
import hashlib
import math
import signal
import sys
import threading
import zlib
from fnmatch import fnmatchcase
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.progress import MofNCompleteColumn, Progress

from ssmrt.models import CheckpointError, create, save

STATE_VERSION = 2
SAVE_EVERY = 50
WARM_UP_STEPS = 40
MOST_SCORED_BYTES = 2**20
HEAD_DIM = 32


def positive(kind):
    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError("must be positive")
        return kind(text)

    return number


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, count = parser.add_argument, positive(int)
    add("folder", type=Path)
    add("-o", "--output", type=Path, required=True)
    add("--pattern", default="*.txt", help="the files to read, at any depth")
    add("--exclude", nargs="*", default=[], help="patterns for names of files and folders to skip")
    add("--layer", choices=["Mamba1", "Mamba2", "Mamba3"], default="Mamba2")
    add("--width", type=count, default=128, help=f"a multiple of {HEAD_DIM}")
    add("--expand", type=count, default=2, help="a Mamba layer's width, as a multiple of --width")
    add("--layers", type=count, default=4)
    add("--attention", type=int, nargs="*", default=[], help="the layers that attend, from 0")
    add("--mlp", type=count, help="the width of an MLP after each layer, rounded up to 128")
    add("--steps", type=count, default=2000)
    add("--batch", type=count, default=4, help="windows in a step")
    add("--length", type=count, default=512, help="bytes in a window, a multiple of 4")
    add("--learning-rate", type=positive(float), default=0.01)
    add("--seed", type=int, default=0)
    add("--device", default="cpu")
    options = parser.parse_args()
    if options.width % HEAD_DIM or options.length % 4:
        parser.error(f"--width must be a multiple of {HEAD_DIM}, and --length of 4")
    if not all(0 <= layer < options.layers for layer in options.attention):
        parser.error(f"--attention takes layers from 0 to {options.layers - 1}")
    return options


def read_text(options):
    """The bytes to train on, and those of the files held out: about one in twenty, by name."""
    training, held_out = bytearray(), bytearray()
    for path in sorted(filter(Path.is_file, options.folder.rglob(options.pattern))):
        name = path.relative_to(options.folder)
        if not any(fnmatchcase(part, skip) for part in name.parts for skip in options.exclude):
            (training if zlib.crc32(bytes(name)) % 20 else held_out).extend(path.read_bytes())
    if len(training) <= options.length:
        sys.exit(
            f"{options.folder} has {len(training)} bytes of {options.pattern} to train on; "
            f"give more than {options.length}, or another --pattern"
        )
    return training, held_out


def model_config(options):
    """In the terms of mamba_ssm's config.json."""
    # Bytes need shorter memories than mamba_ssm's default steps, 0.001 to 0.1, start with.
    mamba = {"layer": options.layer, "expand": options.expand, "dt_min": 0.02, "dt_max": 1.0}
    if options.layer != "Mamba1":
        mamba |= {"d_state": 32, "headdim": HEAD_DIM}
    # The convolution lets one layer learn to copy. Without a rotary embedding, no position is new
    # to the model when a text outgrows the windows that it was trained on.
    attention = {"num_heads": options.width // HEAD_DIM, "causal": True, "d_conv": 4}
    return {
        "d_model": options.width,
        "d_intermediate": options.mlp or 0,
        "n_layer": options.layers,
        "vocab_size": 256,
        "ssm_cfg": mamba,
        "attn_layer_idx": options.attention,
        "attn_cfg": attention | {"qkv_proj_bias": False, "out_proj_bias": False},
        "tie_embeddings": False,
    }


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each update's singular values moved close to 1.

    torch.optim.Muon does that in bf16, which most CPUs only emulate.
    """

    def __init__(self, matrices, momentum=0.95, weight_decay=0.05):
        super().__init__(matrices, {"lr": 0, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for matrix in group["params"]:
            average = self.state[matrix].setdefault("average", torch.zeros_like(matrix))
            average.lerp_(matrix.grad, 1 - group["momentum"])
            update = matrix.grad.lerp(average, group["momentum"])
            tall = len(matrix) / matrix.shape[1]
            update = orthogonalised(update.T).T * tall**0.5 if tall > 1 else orthogonalised(update)
            matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def orthogonalised(wide):
    """Five Newton-Schulz steps, with the usual coefficients."""
    wide = wide / (wide.norm() + 1e-12)
    for _ in range(5):
        gram = wide @ wide.T
        wide = wide.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide


def build_optimizers(model):
    """Muon for the blocks' projections, and Adam for the rest."""
    matrices, others = [], []
    for name, parameter in model.named_parameters():
        (matrices if name.endswith("_proj.weight") else others).append(parameter)
    return [Muon(matrices), torch.optim.Adam(others, betas=(0.9, 0.98), fused=True)]


def schedule(steps, step):
    """The share of the learning rate, and the pieces that each window is cut into.

    After a warm-up the rate holds, on short windows, which are cheaper. In the second half it
    falls to zero, on whole ones.
    """
    share = min((step + 1) / WARM_UP_STEPS, 1, 2 * (steps - step) / steps)
    return share, 4 if 2 * step < steps else 1


def bits(model, text, starts, length, device):
    """The cost of each of the `length` bytes that follow each start."""
    data = torch.frombuffer(text, dtype=torch.uint8)
    windows = data[starts[:, None] + torch.arange(length + 1)].long().to(device)
    logits = model(windows[:, :-1])
    nats = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none")
    return nats.view(-1, length) / math.log(2)


@torch.no_grad()
def score(model, text, length, device):
    """The bits of every byte but the first. Windows overlap by half, and a byte counts once."""
    scores, done, total = [], 0, len(text) - 1
    while done < total:
        start = max(done - length // 2, 0)
        end = min(start + length, total)
        scores.append(
            bits(model, text, torch.tensor([start]), end - start, device)[0, done - start :]
        )
        done = end
    return torch.cat(scores)


def read_state(path, run, steps):
    """What an earlier run saved, if this run would have come to the same point."""
    saved = torch.load(path, map_location="cpu", weights_only=True)
    if changed := [name for name in run if saved["run"].get(name) != run[name]]:
        sys.exit(f"{path} was started with another {', '.join(changed)}; choose a new --output")
    if any(schedule(steps, s) != schedule(saved["steps"], s) for s in range(saved["step"])):
        sys.exit(
            f"{path} is at step {saved['step']} of {saved['steps']}, and --steps can change only "
            "in the first half of both runs; choose a new --output"
        )
    return saved


def train(model, text, options):
    optimizers, sampler = build_optimizers(model), torch.Generator().manual_seed(options.seed)
    path, step = options.output / "training.pt", 0
    free = ("folder", "output", "device", "steps")
    run = {name: value for name, value in vars(options).items() if name not in free}
    run |= {"text": hashlib.sha256(text).hexdigest(), "version": STATE_VERSION}
    if path.exists():
        saved = read_state(path, run, options.steps)
        for part, state in zip([model, *optimizers], saved["parts"], strict=True):
            part.load_state_dict(state)
        sampler.set_state(saved["sampler"])
        step = saved["step"]
        print(f"Resuming after step {step}")

    def save_state():
        state = {"run": run, "step": step, "steps": options.steps, "sampler": sampler.get_state()}
        state["parts"] = [part.state_dict() for part in (model, *optimizers)]
        torch.save(state, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)

    # Ctrl-C waits for the step to end, so that what is saved is never half updated.
    interrupted, losses = threading.Event(), []
    handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        bar = progress.add_task("Training", total=options.steps, completed=step)
        while step < options.steps and not interrupted.is_set():
            share, pieces = schedule(options.steps, step)
            batch, length = options.batch * pieces, options.length // pieces
            starts = torch.randint(len(text) - length, (batch,), generator=sampler)
            loss = bits(model, text, starts, length, options.device).mean()
            model.zero_grad()
            loss.backward()
            if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                sys.exit(f"the gradient is not finite at step {step}; lower --learning-rate")
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = share * options.learning_rate
                optimizer.step()
            step += 1
            losses = [*losses[1 - SAVE_EVERY :], loss.item()]
            status = f"{sum(losses) / len(losses):.3f} bits per byte"
            progress.update(bar, completed=step, description=status)
            if step % SAVE_EVERY == 0:
                save_state()
                if not progress.console.is_terminal:  # where the bar does not show
                    print(f"Step {step}: {status}", flush=True)
    save_state()
    signal.signal(signal.SIGINT, handler)
    if interrupted.is_set():
        sys.exit(f"Stopped after step {step}; run the same command to resume")


def main():
    options = parse_options()
    training, held_out = read_text(options)
    options.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(options.seed)
    torch.set_flush_denormal(True)
    model = create(model_config(options)).to(options.device)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"{size:,} parameters; {len(training):,} bytes to train on, {len(held_out):,} held out")
    train(model, training, options)
    save(model.eval(), options.output / "checkpoint")
    if len(held_out) > 1:
        scores = score(model, held_out[:MOST_SCORED_BYTES], options.length, options.device)
        print(f"Held-out files: {scores.mean():.3f} bits per byte over {len(scores):,} bytes")

    from ssmrt.export import export_checkpoint  # slow to import, so bad options need not wait

    export_checkpoint(options.output / "checkpoint", options.output / "onnx")
    print(f"Exported to {options.output / 'onnx'}")


if __name__ == "__main__":
    try:
        main()
    except (CheckpointError, OSError) as error:
        sys.exit(str(error))
