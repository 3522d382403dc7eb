"""The engine on the CPU at the mamba2-130m shape: batching, caching and sampling.

python -m benchmarks.engine FOLDER [--only decode|cache|overhead]

FOLDER keeps the random checkpoint and its conversions between runs.
"""

import argparse
import functools
import importlib.util
import os
import time
import timeit
from pathlib import Path

import numpy as np

from benchmarks.cpu_timing import pin_threads
from ssmrt.runtime import Generator, Limits, Sampling

BATCH, PROMPT, STEPS, PREFIX, QUESTION = 16, 8, 24, 2000, 20
TOKENS, OVERHEAD_STEPS = 50277, 100


def prepare(folder, shape):
    if not (folder / "export").exists():
        from benchmarks.shapes import write_checkpoint
        from ssmrt.export import export_checkpoint

        write_checkpoint(shape, folder / "checkpoint")
        export_checkpoint(folder / "checkpoint", folder / "export")


def open_generator(folder, threads, shape="mamba2-130m", **limits):
    prepare(folder, shape)
    generator = Generator(
        folder / "export", "cpu", threads, limits=Limits(draft_tokens=0, **limits)
    )
    pin_threads()
    return generator


def decode(generator, prompts, **options):
    """Each prompt's tokens, and the seconds from the last first token to the end."""
    sampling = Sampling(max_tokens=STEPS + 1, **{"temperature": 0, **options})
    # A step under way while the prompts are submitted makes them all start in the next one.
    with generator.submit(prompts[0], Sampling(max_tokens=1)):
        time.sleep(0.005)
        requests = [generator.submit(prompt, sampling) for prompt in prompts]
    firsts = [next(request).token_ids for request in requests]
    start, steps = time.perf_counter(), generator.statistics().steps
    rests = [request.result().token_ids for request in requests]
    seconds = time.perf_counter() - start
    assert generator.statistics().steps - steps <= STEPS, "the prompts did not start together"
    return np.hstack([firsts, rests]), seconds


def open_peer(folder, threads):
    if importlib.util.find_spec("llama_cpp") is None:
        print("llama-cpp-python is not installed, so there is no peer")
        return None
    from benchmarks.gguf_conversion import write_gguf
    from benchmarks.llama_peer import LlamaPeer

    if not (folder / "model.gguf").exists():
        write_gguf(folder / "checkpoint", folder / "model.gguf")
    return LlamaPeer(folder / "model.gguf", BATCH, threads)


def seconds_to_read(size):
    """A step cannot be quicker than one pass over the weights."""
    matrix, vector = np.ones((size // (4 * 768), 768), np.float32), np.ones(768, np.float32)
    return min(timeit.repeat(lambda: matrix @ vector, number=1, repeat=10))


def batching(folder, threads, repeats):
    generator = open_generator(folder, threads, cache_bytes=0)
    peer = open_peer(folder, threads)
    prompts = np.random.default_rng(0).integers(TOKENS, size=(BATCH, PROMPT))
    if peer:
        peer.generate(prompts[:1, :1], 0, TOKENS)  # which starts its threads
        pin_threads()
    expected, _ = decode(generator, prompts)
    ours, theirs = {1: [], BATCH: []}, {1: [], BATCH: []}
    for _ in range(repeats):
        for batch in ours:
            tokens, seconds = decode(generator, prompts[:batch])
            assert np.array_equal(tokens, expected[:batch])
            ours[batch].append(batch * STEPS / seconds)
            if peer:
                tokens, seconds = peer.generate(prompts[:batch], STEPS, TOKENS)
                assert (tokens == expected[:batch]).all(1).mean() > 0.8  # near ties aside
                theirs[batch].append(batch * STEPS / seconds)
    floor = seconds_to_read((folder / "export" / "model.onnx.data").stat().st_size)
    for batch in ours:
        rate = max(ours[batch])
        line = f"decode x{batch:<2}  ours {rate:6.1f} tokens/s ({rate / max(ours[1]):.2f}x one)"
        if peer:
            line += f"  llama.cpp {max(theirs[batch]):6.1f} (ours {rate / max(theirs[batch]):.2f}x)"
        print(f"{line}  floor {batch / floor:6.1f}")


def prefix_cache(folder, threads, repeats):
    generator = open_generator(folder, threads)
    random = np.random.default_rng(0)
    prefix = random.integers(TOKENS, size=PREFIX).tolist()
    questions = random.integers(TOKENS, size=(2 + repeats, QUESTION)).tolist()

    def first_token(prompt, generator=generator):
        start = time.perf_counter()
        with generator.submit(prompt, Sampling(max_tokens=2, temperature=0)) as request:
            token = next(request).token_ids[0]
            seconds = time.perf_counter() - start
            return seconds, request.result().usage.cached_tokens, token

    first_token(random.integers(TOKENS, size=512))
    passes = [first_token(prefix + question) for question in questions]
    again = first_token(prefix + questions[-1])
    with open_generator(folder, threads, cache_bytes=0) as bare:
        uncached = first_token(prefix + questions[-1], bare)
    assert passes[-1][2] == again[2] == uncached[2]
    cold = min(passes[0], uncached)
    rows = {"cold": cold, "second question": passes[1], "later": min(passes[2:]), "same": again}
    for name, (seconds, cached, _) in rows.items():
        gain = cold[0] / seconds
        print(f"first token, {name:<16}{1e3 * seconds:8.1f} ms  {cached:4} cached  {gain:6.1f}x")


def overhead(folder, _threads, repeats):
    """CPU time on one thread, for a model so small that the engine and the sampler show."""
    generator = open_generator(folder / "tiny", 1, "mamba2-tiny", cache_bytes=0)
    prompts = np.random.default_rng(0).integers(TOKENS, size=(BATCH, PROMPT)).tolist()
    for name, options in {
        "greedy": {"temperature": 0},
        "temperature": {"temperature": 1},
        "top-k 40, top-p 0.9": {"temperature": 1, "top_k": 40, "top_p": 0.9},
        "top-p 0.9": {"temperature": 1, "top_p": 0.9},
    }.items():
        sampling = Sampling(max_tokens=OVERHEAD_STEPS, ignore_end_tokens=True, **options)
        for batch in (1, BATCH):
            run = functools.partial(generator.generate, prompts[:batch], sampling)
            assert {len(result.token_ids) for result in run()} == {OVERHEAD_STEPS}
            seconds = min(timeit.repeat(run, timer=time.process_time, number=1, repeat=repeats))
            print(f"step x{batch:<2} {name:<20} {1e3 * seconds / OVERHEAD_STEPS:6.2f} ms")


def main():
    parts = {"decode": batching, "cache": prefix_cache, "overhead": overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=4)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments.folder, arguments.threads, arguments.repeats)


if __name__ == "__main__":
    main()
