"""Many clients on one engine, with a penalty, a schema or the prefix cache, against plain greedy.

python -m benchmarks.traffic FOLDER [--model NAME] [--device D] [--tokenizer FILE] [--only CASE...]

Each client is a thread that sends one prompt after another. The prompts are random, so the prefix
cache gets no hits. FOLDER keeps the bf16 export, which has random weights and a real tokenizer.
Such a model repeats itself, so speculative decoding is off.
"""

import argparse
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer

from benchmarks.quick_export import prepare
from ssmrt.runtime import Generator, Limits, Sampling
from ssmrt.runtime.format.checksums import write_checksums
from ssmrt.runtime.format.metadata import read_metadata, write_metadata

PROMPT_TOKENS, REPLY_TOKENS = (100, 900), (96, 160)
FIELDS = {
    "title": {"type": "string", "maxLength": 60},
    "year": {"type": "integer", "minimum": 0, "maximum": 3000},
    "kind": {"enum": ["article", "book", "thesis"]},
    "summary": {"type": "string", "maxLength": 200},
}
RECORD = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}
RECORDS = {"type": "array", "items": RECORD | {"additionalProperties": False}, "minItems": 50}
CASES = {
    "greedy": {},
    "top-p": {"temperature": 1, "top_p": 0.9},
    "penalty": {"repetition_penalty": 1.1},
    "schema": {"json_schema": RECORDS},
    "string": {"json_schema": {"type": "string", "minLength": 5000}},  # which forces no token
    "cache": {},
}


def with_tokenizer(export, source):
    """An export on the same weights that has this tokenizer: a tokenizer.json, or a hub id."""
    folder = export.with_name(f"{export.name}-text")
    if not (folder / "model.onnx").exists():
        read = Tokenizer.from_file if Path(source).exists() else Tokenizer.from_pretrained
        tokenizer = read(source)
        model, text = onnx.load(export / "model.onnx", load_external_data=False), tokenizer.to_str()
        entries = {entry.key: entry.value for entry in model.metadata_props}
        language = read_metadata(entries)
        count = min(language.token_count, tokenizer.get_vocab_size())
        entries |= write_metadata(replace(language, tokenizer="file", token_count=count))
        onnx.helper.set_model_props(model, entries | write_checksums(text.encode()))
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_bytes(text.encode())
        (folder / "model.onnx.data").hardlink_to(export / "model.onnx.data")
        (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder


def run_clients(generator, case, clients, requests, seed):
    """Tokens per second, and steps. The lengths are the same for every `seed`."""
    sizes, tokens = np.random.default_rng(0), np.random.default_rng(seed)

    def request():
        prompt = tokens.integers(
            generator.metadata.token_count, size=sizes.integers(*PROMPT_TOKENS)
        )
        options = {"temperature": 0, "max_tokens": int(sizes.integers(*REPLY_TOKENS))}
        return prompt.tolist(), Sampling(ignore_end_tokens=True, **options | CASES[case])

    def client(own):
        return [(generator.generate(prompt, sampling), sampling) for prompt, sampling in own]

    work = [[request() for _ in range(requests)] for _ in range(clients)]
    steps, start = generator.statistics().steps, time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        results = [result for own in pool.map(client, work) for result in own]
    seconds = time.perf_counter() - start
    for result, sampling in results:
        assert len(result.token_ids) == sampling.max_tokens and not result.usage.cached_tokens
        if case == "schema":
            assert result.text.startswith('[{"title":')
    generated = sum(len(result.token_ids) for result, _ in results)
    return generated / seconds, generator.statistics().steps - steps


def check(generator, case):
    """A reply among others must follow its rules: here, by the logits of a plain prefill."""
    sampling = Sampling(max_tokens=48, **{"temperature": 0} | CASES[case])
    prompts = [list(range(first, first + 80)) for first in range(100, 108)]
    reply = generator.generate(prompts, sampling)[0]
    if case == "schema":
        assert isinstance(json.JSONDecoder().raw_decode(reply.text[10:].lstrip())[0], str)
    if sampling.temperature or sampling.json_schema:
        return
    tokens, penalty = prompts[0] + reply.token_ids, sampling.repetition_penalty or 1
    logits = generator.logits(tokens)[:, : generator.metadata.token_count]
    for at in range(len(prompts[0]), len(tokens)):
        row, seen = logits[at - 1], tokens[:at]
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        assert row.max() - row[tokens[at]] < 0.3 * row.std()  # near ties in bf16 aside


def main(arguments=None, timing=contextlib.nullcontext):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="mamba2-2.7b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=3, help="of each client")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--state-gib", type=int, default=16)
    options = parser.parse_args(arguments)
    export = with_tokenizer(prepare(options.folder, options.model)[1], options.tokenizer)
    limits = Limits(
        max_sequences=options.clients, state_bytes=options.state_gib << 30, draft_tokens=0
    )
    with contextlib.ExitStack() as stack:

        def opened(limits):
            return stack.enter_context(Generator(export, options.device, limits=limits))

        bare, cases = (
            opened(replace(limits, cache_bytes=0)),
            dict.fromkeys(["greedy", *options.only]),
        )
        generators = {case: opened(limits) if case == "cache" else bare for case in cases}
        for case, generator in generators.items():
            check(generator, case)
            if case in ("greedy", "cache"):  # captures the graphs, and fills the cache
                run_clients(generator, case, options.clients, options.requests, seed=0)
        best = dict.fromkeys(cases, (0, 0))
        with timing():
            for seed in range(1, 1 + options.repeats):
                for case, generator in generators.items():
                    measured = run_clients(generator, case, options.clients, options.requests, seed)
                    best[case] = max(best[case], measured)
    for case, (rate, steps) in best.items():
        share = rate / best["greedy"][0]
        print(
            f"{options.model} {case:8} {rate:9,.0f} tokens/s {share:5.0%} in {steps} steps",
            flush=True,
        )


if __name__ == "__main__":
    main()
