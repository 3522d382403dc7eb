"""What quantising costs in perplexity, beside plain round-to-nearest in blocks of 32.

python -m benchmarks.quantization CHECKPOINT TEXT_FILE [--tokens 8192]

Ours is measured on the exported file, through the kernels. The peer has the same 4.5 bits a weight
(4-bit integers and an fp16 scale, as in llama.cpp's q4_0), and is given every advantage: it leaves
the same rows unquantised, and runs in fp32 PyTorch with no rounding of activations.
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from ssmrt.export import export_checkpoint
from ssmrt.models import load
from ssmrt.runtime import Generator

WINDOW = 512


def perplexity(logits_of, windows):
    losses = [F.cross_entropy(logits_of(ids)[:-1], torch.tensor(ids[1:])) for ids in windows]
    return math.exp(torch.stack(losses).mean())


def round_to_nearest(weight):
    blocks = F.pad(weight, (0, -weight.shape[-1] % 32)).unflatten(-1, (-1, 32))
    scales = (blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8).half().float()
    rounded = (blocks / scales).nan_to_num(0).round().clamp(-8, 7) * scales
    return rounded.flatten(-2)[..., : weight.shape[-1]]


def plainly_rounded(checkpoint, exported):
    """The model with the rows that `exported` quantises rounded to nearest."""
    import onnx

    graph = onnx.load(exported / "model.onnx", load_external_data=False).graph
    rows = {}
    for node in graph.node:
        sizes = [a.i for a in node.attribute if a.name in ("features", "rows")]
        for name in (name for name in node.input if name.endswith(".tiles")):
            rows[name.removeprefix("model.").removesuffix(".tiles")] = sizes[0] if sizes else None
    model = load(checkpoint)
    for name, count in rows.items():
        weight = model.get_parameter(name)
        weight.data = weight.clone()
        weight[..., :count, :] = round_to_nearest(weight[..., :count, :])
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=8192)
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for kind in ("int8", "int4"):
            print(export_checkpoint(options.checkpoint, folder, quantize=kind))
            with Generator(folder, device="cpu") as generator:
                ids = generator.encode(options.text.read_text("utf-8-sig"))[: options.tokens]
                windows = [ids[i : i + WINDOW] for i in range(0, len(ids) - WINDOW + 1, WINDOW)]
                results[kind] = perplexity(lambda w: torch.from_numpy(generator.logits(w)), windows)
        peer, original = plainly_rounded(options.checkpoint, Path(folder)), load(options.checkpoint)
        results["nearest"] = perplexity(lambda w: peer(torch.tensor([w]))[0], windows)
        base = perplexity(lambda w: original(torch.tensor([w]))[0], windows)
    rises = ", ".join(f"{kind} {value / base - 1:+.2%}" for kind, value in results.items())
    print(f"perplexity {base:.3f} on {len(windows) * WINDOW} tokens: {rises}")


if __name__ == "__main__":
    main()
