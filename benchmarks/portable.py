"""Stock onnxruntime on the function bodies, against transformers' PyTorch path, on the CPU.

python -m benchmarks.portable mamba2 [--threads 2] [--keep FOLDER]

Both run the same random weights at the 130m shape. The floor is the projections alone.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from ssmrt.export import export_checkpoint
from ssmrt.runtime import Generator
from ssmrt.runtime.tools.bench import time_generation

PROMPT, STEPS, REPEATS = 512, 16, 3
# With larger weights, 24 random layers amplify rounding until no two implementations agree to 1e-4.
SHAPE = {
    "hidden_size": 768,
    "num_hidden_layers": 24,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}
CONFIGS = {
    "mamba": transformers.MambaConfig(vocab_size=50280, **SHAPE),
    # transformers is faster on the CPU with chunks of 64 than with the checkpoint's 256.
    "mamba2": transformers.Mamba2Config(
        vocab_size=50288, num_heads=24, head_dim=64, n_groups=1, chunk_size=64, **SHAPE
    ),
}


def best_seconds(work):
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def time_transformers(model, ids):
    """Prefill and decode, in tokens/s."""
    prefill = best_seconds(lambda: model(ids, use_cache=True, logits_to_keep=1))
    cache = model(ids[:, :8], use_cache=True).cache
    decode = best_seconds(
        lambda: [model(ids[:, t, None], cache=cache, use_cache=True) for t in range(STEPS)]
    )
    return PROMPT / prefill, STEPS / decode


def time_projections(model):
    layers = [m for m in model.backbone.modules() if isinstance(m, torch.nn.Linear)]
    inputs = {m.in_features: torch.randn(PROMPT, m.in_features) for m in layers}
    return PROMPT / best_seconds(lambda: all(m(inputs[m.in_features]).numel() for m in layers))


@torch.no_grad()
def compare(family, folder, threads):
    if not (folder / "export").exists():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(CONFIGS[family]).save_pretrained(
            folder / "in"
        )
        export_checkpoint(folder / "in", folder / "export")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "in").eval()
    start = time.perf_counter()
    generator = Generator(folder / "export", device="portable", threads=threads)
    opening = time.perf_counter() - start

    ids = torch.randint(50277, (1, PROMPT))
    expected = model(ids[:, :130]).logits[0].numpy()
    error = np.linalg.norm(generator.logits(ids[0, :130].tolist()) - expected)
    assert error < 1e-4 * np.linalg.norm(expected), "the logits differ from transformers'"

    ours = time_generation(
        generator, prompt=PROMPT, generate=STEPS, batch=1, repeats=REPEATS, vocabulary=50277
    )
    prefill, decode = time_transformers(model, ids)
    print(
        f"{family}-130m, tokens/s. Prefill: portable {ours.prefill_tokens_per_s:.0f}, transformers "
        f"{prefill:.0f}, projections alone {time_projections(model):.0f}. Decode: portable "
        f"{ours.decode_tokens_per_s:.1f}, transformers {decode:.1f}. Opened in {opening:.1f} s."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=CONFIGS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the export between runs")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        compare(options.family, (options.keep or Path(scratch)) / options.family, options.threads)


if __name__ == "__main__":
    main()
