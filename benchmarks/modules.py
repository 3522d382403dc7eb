"""Whole exported modules on the CPU: our kernels against stock onnxruntime and OpenVINO.

Both peers run the file that torch.onnx.export writes, in fp32. "portable" is our file without our
library, and "int8" is our quantised file. Exports are kept in --folder, so a second run only times.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks.cpu_timing import best_seconds, require_close, unpin_caller
from ssmrt.custom_ops import references_only
from ssmrt.export import export, stand_ins
from ssmrt.models import VisionMamba
from ssmrt.runtime import Session

PEERS = ("onnxruntime", "openvino")
CONTENDERS = (*PEERS, "int8", "portable", "pytorch")
ROUNDS = 7


def noise(*shape):
    return lambda: {"x": torch.randn(shape)}


def tokens(*lengths):
    """A batch of texts, padded to the longest."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return lambda: {"input_ids": torch.randint(1, 30000, mask.shape) * mask, "attention_mask": mask}


IMAGE = noise(1, 3, 224, 224)


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    inputs: Callable[[], dict[str, torch.Tensor]] = IMAGE
    has_stock: bool = True
    """torch.onnx.export cannot write a scan, other than by unrolling it."""


def from_timm(name, **options):
    import timm

    return timm.create_model(name, **options)


def with_fitted_norms(name):
    """With random weights and default batch norms, activations would fade into denormals."""
    module = from_timm(name, bn_momentum=1.0)
    module(torch.randn(4, 3, 224, 224))
    return module


class MiniLM(nn.Module):
    """The shape of all-MiniLM-L6-v2."""

    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
        self.bert = BertModel(BertConfig(num_hidden_layers=6, **sizes), add_pooling_layer=False)

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids, attention_mask).last_hidden_state


def speech_mamba():
    with stand_ins():
        from mamba_ssm import Mamba

        return nn.Sequential(Mamba(128), Mamba(128))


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


MODELS = {
    "mobilenetv3": Model(partial(with_fitted_norms, "mobilenetv3_large_100")),
    "efficientnet_b0": Model(partial(with_fitted_norms, "efficientnet_b0")),
    "resnet18": Model(partial(from_timm, "resnet18", zero_init_last=False)),
    # The usual first layer scale, 1e-6, would hide ConvNeXt's blocks from the check.
    "convnext_tiny": Model(partial(from_timm, "convnext_tiny", ls_init_value=0.3)),
    "vit_small": Model(partial(from_timm, "vit_small_patch16_224")),
    "minilm": Model(MiniLM, tokens(128)),
    "minilm_padded": Model(MiniLM, tokens(32, 9, 14, 21, 12, 27, 17, 11)),
    "vim_tiny": Model(VisionMamba, has_stock=False),
    "speech_mamba": Model(speech_mamba, noise(1, 1024, 128), has_stock=False),
    "separable_1d_31": Model(partial(separable, nn.Conv1d, 256, 31), noise(1, 256, 1024)),
    "separable_2d_31": Model(partial(separable, nn.Conv2d, 64, 31), noise(1, 64, 56, 56)),
}


def in_session(path, device, threads):
    session = Session(path, device, threads)
    return lambda feed: next(iter(session.run(feed).values()))


def in_openvino(path, threads):
    import openvino

    # On a processor with bf16, OpenVINO would otherwise compute in that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def contenders(name, model, options):
    """Checked functions that each run the model once."""
    unpin_caller()
    torch.manual_seed(0)
    module, inputs, threads = model.build().eval(), model.inputs(), options.threads
    example = tuple(inputs.values())

    def exported(suffix, write, **settings):
        path = options.folder / f"{name}{suffix}.onnx"
        if not path.exists():
            write(module, example, path, input_names=list(inputs), verbose=False, **settings)
        return path

    def pytorch(_):
        with references_only():
            return module(*example).numpy()

    ours, stock = partial(exported, "", export), partial(exported, ".stock", torch.onnx.export)
    openers = {
        "cpu": lambda: in_session(ours(), "cpu", threads),
        "onnxruntime": lambda: in_session(stock(), "portable", threads),
        "openvino": lambda: in_openvino(stock(), threads),
        "int8": lambda: in_session(exported(".int8", export, quantize="int8"), "cpu", threads),
        "portable": lambda: in_session(ours(), "portable", threads),
        "pytorch": lambda: pytorch,
    }
    feed = {key: value.numpy() for key, value in inputs.items()}
    runs, expected = {}, torch.from_numpy(pytorch(feed))
    for label in ("cpu", *options.against):
        if model.has_stock or label not in PEERS:
            runs[label] = partial(openers[label](), feed)
            require_close(torch.tensor(runs[label]()), expected, 0.1 if label == "int8" else None)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--against", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    for name in options.only:
        best = best_seconds(contenders(name, MODELS[name], options), ROUNDS)
        ours = best.pop("cpu")
        peers = (f"{peer} {1e3 * time:.2f} ({time / ours:.2f}x)" for peer, time in best.items())
        print(f"{name}: cpu {1e3 * ours:.2f} ms; {', '.join(peers)}", flush=True)


if __name__ == "__main__":
    main()
