"""A quantised language model on the portable bodies, against our kernels: memory and speed.

python -m benchmarks.portable_quantized EXPORT [--only cpu|portable|stock|standard]

"stock" is a plain onnxruntime session, and "standard" is one on the bodies that dequantise. Each
runs in a new process, on one thread. Linux only.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort

from ssmrt.runtime import Generator, Limits, Sampling

PROMPT, STEPS, REPEATS = 256, 16, 3
TOKENS = np.random.default_rng(0).integers(256, size=PROMPT).tolist()


def megabytes(kind):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{kind}:\s+(\d+)", status)[1]) * 1024 / 1e6


def through_generator(folder, device):
    """Functions that give the logits of a prompt's last token, and that generate tokens."""
    generator = Generator(
        folder, device, 1, limits=Limits(max_sequences=1, cache_bytes=0, draft_tokens=0)
    )

    def generate(prompt, count):
        sampling = Sampling(max_tokens=count, temperature=0, ignore_end_tokens=True)
        generator.generate(prompt, sampling)

    return lambda prompt: generator.logits(prompt)[-1], generate


def through_stock(folder, _):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    shapes = {value.name: value.shape for value in session.get_inputs()}

    def generate(prompt, count):
        binding, past = session.io_binding(), 0
        table = None
        for name, (rows, *shape) in shapes.items():
            if name.startswith("past."):
                pages = (PROMPT + STEPS) // shape[1] + 1 if rows == "pages" else 1
                table = [range(pages)] if rows == "pages" else table
                pool = ort.OrtValue.ortvalue_from_numpy(np.zeros((pages, *shape), np.float32))
                binding.bind_ortvalue_input(name, pool)
                binding.bind_ortvalue_output(name.replace("past.", "present."), pool)
                pools.append(pool)
        for _ in range(count):
            indices = {"offsets": [0, len(prompt)], "slots": [0], "past_lengths": [past]}
            indices |= {"logit_rows": [len(prompt) - 1]} | ({"block_table": table} if table else {})
            feeds = {name: np.array(values, np.int32) for name, values in indices.items()}
            feeds["input_ids"] = np.array(prompt, np.int64)
            for name, values in feeds.items():
                binding.bind_cpu_input(name, values)
            binding.bind_output("logits")
            session.run_with_iobinding(binding)
            logits = binding.get_outputs()[-1].numpy()[0]
            past, prompt = past + len(prompt), [int(logits.argmax())]
        pools.clear()
        return logits

    pools = []  # a binding does not keep their arrays alive
    return lambda prompt: generate(prompt, 1), generate


def measure(open_model, folder, device):
    def seconds(work, *arguments):
        start = time.process_time()
        work(*arguments)
        return time.process_time() - start

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = megabytes("VmRSS"), time.process_time()
    last_logits, generate = open_model(folder, device)
    opening = time.process_time() - start
    logits = last_logits(TOKENS[:8])
    decode = min(seconds(generate, TOKENS[:1], STEPS) for _ in range(REPEATS)) / STEPS
    peak, held = megabytes("VmHWM") - before, megabytes("VmRSS") - before
    prefill = min(seconds(generate, TOKENS, 1) for _ in range(REPEATS)) / PROMPT
    return logits, (
        f"opens in {opening:.1f} s; peak {peak:.0f} MB, then {held:.0f} MB, and "
        f"{megabytes('VmRSS') - before:.0f} MB after the long prompt; prefill {1e3 * prefill:.2f} "
        f"and decode {1e3 * decode:.1f} ms a token"
    )


def with_standard_bodies(export, folder):
    import onnx_ir as ir

    from ssmrt.custom_ops.onnx import attach_bodies

    model = ir.load(export / "model.onnx")
    attach_bodies(model, standard_only=True)
    ir.save(model, folder / "model.onnx", external_data="model.onnx.data")
    return folder


def main():
    rows = ["cpu", "portable", "stock", "standard"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--only", nargs="+", choices=rows, default=rows)
    options = parser.parse_args()
    print(f"{(options.export / 'model.onnx.data').stat().st_size / 1e6:.0f} MB of weights")
    first, fresh = None, multiprocessing.get_context("spawn")
    for row in options.only:
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, fresh) as process:
            folder = options.export
            if row == "standard":
                folder = with_standard_bodies(folder, Path(scratch))
            open_model = through_generator if row in rows[:2] else through_stock
            logits, line = process.submit(measure, open_model, folder, row).result()
        first = logits if first is None else first
        assert np.linalg.norm(logits[: len(first)] - first) < 0.15 * np.linalg.norm(first)
        print(f"{row}: {line}")


if __name__ == "__main__":
    main()
