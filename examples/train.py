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
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.progress import MofNCompleteColumn, Progress

from ssmrt.export import export_checkpoint, stand_ins

STATE_VERSION = 1
SAVE_EVERY = 50
HELD_OUT_WINDOWS = 256
HEAD_DIM = 32


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--pattern", default="*.txt", help="the files to read, at any depth")
    parser.add_argument("--layer", choices=["Mamba1", "Mamba2", "Mamba3"], default="Mamba2")
    parser.add_argument("--width", type=positive, default=128)
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--attention", type=int, nargs="*", default=[], help="layers, from 0")
    parser.add_argument("--steps", type=positive, default=2000)
    parser.add_argument("--batch", type=positive, default=8)
    parser.add_argument("--length", type=positive, default=256)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.width % HEAD_DIM:
        parser.error(f"--width must be a multiple of {HEAD_DIM}")
    if not all(0 <= layer < options.layers for layer in options.attention):
        parser.error(f"--attention takes layers from 0 to {options.layers - 1}")
    return options


def read_text(options):
    """The bytes to train on, and those of the files held out: about one in twenty, by name."""
    training, held_out = bytearray(), bytearray()
    for path in sorted(filter(Path.is_file, options.folder.rglob(options.pattern))):
        hold = zlib.crc32(bytes(path.relative_to(options.folder))) % 20 == 0
        (held_out if hold else training).extend(path.read_bytes())
    if len(training) <= options.length:
        sys.exit(
            f"{options.folder} has {len(training)} bytes of {options.pattern} to train on; "
            f"give more than {options.length}, or another --pattern"
        )
    return training, held_out


def build_model(options):
    """mamba_ssm's own class, running on ssmrt's ops."""
    with stand_ins():
        from mamba_ssm.models.config_mamba import MambaConfig
        from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

        sizes = {} if options.layer == "Mamba1" else {"d_state": 64, "headdim": HEAD_DIM}
        heads = options.width // HEAD_DIM
        config = MambaConfig(
            d_model=options.width,
            n_layer=options.layers,
            vocab_size=256,
            ssm_cfg={"layer": options.layer, **sizes},
            attn_layer_idx=options.attention,
            attn_cfg={"num_heads": heads, "causal": True, "rotary_emb_dim": HEAD_DIM // 2},
        )
        return MambaLMHeadModel(config).to(options.device)


def build_optimizer(model):
    decayed, others = [], []
    for name, parameter in model.named_parameters():
        (decayed if name.endswith("weight") and parameter.dim() == 2 else others).append(parameter)
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95))


def learning_rate(options, step):
    """A short warm-up, then a cosine down to a tenth."""
    done = (step + 1) / options.steps
    return options.learning_rate * min(20 * done, 0.55 + 0.45 * math.cos(math.pi * done))


def bits_per_byte(model, text, starts, options):
    data = torch.frombuffer(text, dtype=torch.uint8)
    windows = data[starts[:, None] + torch.arange(options.length + 1)].long().to(options.device)
    logits = model(windows[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()) / math.log(2)


@torch.no_grad()
def evaluate(model, text, options):
    count = min(HELD_OUT_WINDOWS, (len(text) - 1) // options.length)
    starts = torch.arange(count) * ((len(text) - 1) // count)
    batches = starts.split(options.batch)
    return sum(len(b) * bits_per_byte(model, text, b, options).item() for b in batches) / count


def train(model, text, options):
    optimizer, sampler = build_optimizer(model), torch.Generator().manual_seed(options.seed)
    path, step = options.output / "training.pt", 0
    run = {k: v for k, v in vars(options).items() if k not in ("folder", "output", "device")}
    run |= {"text": hashlib.sha256(text).hexdigest(), "version": STATE_VERSION}
    if path.exists():
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if changed := [name for name in run if saved["run"].get(name) != run[name]]:
            sys.exit(f"{path} was started with another {', '.join(changed)}; choose a new --output")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        sampler.set_state(saved["sampler"])
        step = saved["step"]
        print(f"Resuming after step {step}")

    def save():
        state = {"run": run, "step": step, "sampler": sampler.get_state()}
        state |= {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)

    # Ctrl-C waits for the step to end, so that what is saved is never half updated.
    interrupted = threading.Event()
    handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        bar = progress.add_task("Training", total=options.steps, completed=step)
        while step < options.steps and not interrupted.is_set():
            starts = torch.randint(len(text) - options.length, (options.batch,), generator=sampler)
            loss = bits_per_byte(model, text, starts, options)
            if not loss.isfinite():
                sys.exit(f"the loss is {loss.item()} at step {step}; lower --learning-rate")
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(options, step)
            optimizer.step()
            step += 1
            progress.update(bar, completed=step, description=f"{loss.item():.2f} bits per byte")
            if step % SAVE_EVERY == 0:
                save()
    save()
    signal.signal(signal.SIGINT, handler)
    if interrupted.is_set():
        sys.exit(f"Stopped after step {step}; run the same command to resume")


def main():
    options = parse_options()
    training, held_out = read_text(options)
    options.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(options.seed)
    model = build_model(options)
    train(model, training, options)
    if len(held_out) > options.length:
        print(f"Held-out files: {evaluate(model, held_out, options):.3f} bits per byte")
    model.cpu().save_pretrained(options.output / "checkpoint")
    export_checkpoint(options.output / "checkpoint", options.output / "onnx")
    print(f"Exported to {options.output / 'onnx'}")


if __name__ == "__main__":
    main()
