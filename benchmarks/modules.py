"""Whole exported modules on the CPU: our kernels against stock onnxruntime and PyTorch.

"portable" is our file without our library, and "stock" is the file that torch.onnx.export
writes. Exports are kept in --folder, so that a second run only times.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks.cpu_timing import best_seconds, require_close
from ssmrt.custom_ops import references_only
from ssmrt.export import export, stand_ins
from ssmrt.models import VisionMamba
from ssmrt.runtime import Session

IMAGE = (1, 3, 224, 224)


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    has_stock: bool = True
    """torch.onnx.export cannot write a scan, other than by unrolling it."""


def from_timm(name, **options):
    import timm

    return timm.create_model(name, **options)


def speech_mamba():
    with stand_ins():
        from mamba_ssm import Mamba

        return nn.Sequential(Mamba(128), Mamba(128))


def encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def separable(conv, channels, width):
    return nn.Sequential(
        *(
            layer
            for _ in range(3)
            for layer in (
                conv(channels, channels, width, padding=width // 2, groups=channels),
                nn.SiLU(),
                conv(channels, channels, 1),
            )
        )
    )


TIMM = ("mobilenetv3_large_100", "efficientnet_b0", "convnext_tiny", "vit_small_patch16_224")
MODELS = {
    "vim_tiny": Model(VisionMamba, IMAGE, has_stock=False),
    "speech_mamba": Model(speech_mamba, (1, 1024, 128), has_stock=False),
    **{name: Model(partial(from_timm, name), IMAGE) for name in TIMM},
    "encoder_16": Model(encoder, (8, 16, 256)),
    "encoder_1024": Model(encoder, (1, 1024, 256)),
    "separable_1d_31": Model(partial(separable, nn.Conv1d, 256, 31), (1, 256, 1024)),
    "separable_2d_31": Model(partial(separable, nn.Conv2d, 64, 31), (1, 64, 56, 56)),
}


def contenders(name, model, folder, threads):
    """Checked functions that each run the model once."""
    torch.manual_seed(0)
    module, x = model.build().eval(), torch.randn(model.shape)
    ours, stock = folder / f"{name}.onnx", folder / f"{name}.stock.onnx"
    if not ours.exists():
        print(export(module, x, ours, input_names=["x"]))
    if model.has_stock and not stock.exists():
        torch.onnx.export(module, (x,), stock, input_names=["x"], verbose=False)

    def pytorch():
        with references_only():
            return module(x)

    files = {"cpu": (ours, "cpu"), "portable": (ours, "portable")}
    files |= {"stock": (stock, "portable")} if model.has_stock else {}
    runs, expected = {}, pytorch()
    for label, (path, device) in files.items():
        runs[label] = partial(Session(path, device, threads).run, {"x": x.numpy()})
        require_close(torch.from_numpy(*runs[label]().values()), expected)
    return runs | {"pytorch": pytorch}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    for name in options.only:
        best = best_seconds(contenders(name, MODELS[name], options.folder, options.threads))
        ours = best.pop("cpu")
        peers = (f"{peer} {1e3 * time:.2f} ({time / ours:.2f}x)" for peer, time in best.items())
        print(f"{name}: cpu {1e3 * ours:.2f} ms; {', '.join(peers)}", flush=True)


if __name__ == "__main__":
    main()
