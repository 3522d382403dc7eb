"""Speculative decoding as it is by default, against `Limits(draft_tokens=0)`.

ssmrt export HuggingFaceTB/SmolLM2-135M-Instruct -o EXPORT
python -m benchmarks.speculation EXPORT [--device D] [--threads N] [--batch N...] [--only CASE...]

The two engines take turns, and must give the same tokens. Each figure is the decode rate: from the
first token of the replies to their last. An export without a tokenizer is taken to have random
weights. A bias then makes it repeat one token, and at temperature 1 it never repeats.
"""

import argparse
import contextlib
import time
from dataclasses import replace

import numpy as np

from ssmrt.runtime import Chat, Generator, Limits, Sampling

PASSAGE = (
    "The lighthouse at Varde Point was built in 1874, after three ships ran aground there in a "
    "single winter. Its first keeper, a retired ferry pilot, lit the lamp by hand every evening "
    "and kept a diary of the weather, the passing boats and the birds that struck the glass. The "
    "lamp burned whale oil, then paraffin, and has been electric since 1952. Today the tower is "
    "run from an office on the mainland, and the keeper's cottage is let to visitors in the "
    "summer, who must carry their own drinking water up the two hundred steps from the jetty."
)
GREEDY = Sampling(max_tokens=100, temperature=0, ignore_end_tokens=True)
SAMPLED = replace(GREEDY, temperature=0.8, top_p=0.95, seed=0)
STORY = "Write a story about a gardener who finds an old map."


def cases_for(generator):
    if generator.tokenizer is None:
        noise = replace(SAMPLED, temperature=1, top_p=1)
        return {
            "repeat": ([1, 2, 3], replace(GREEDY, logit_bias={7: 100})),
            "free": ([1, 2, 3], noise),
        }
    if generator.metadata.chat_template is None:
        repeat, story = f"{PASSAGE}\n{PASSAGE[:20]}", "def read(self, "
    else:
        requests = f"Repeat this passage word for word:\n\n{PASSAGE}", STORY
        repeat, story = (Chat([{"role": "user", "content": text}]) for text in requests)
    return {"repeat": (repeat, GREEDY), "free": (story, SAMPLED), "free-greedy": (story, GREEDY)}


def decode(generator, prompt, sampling, batch):
    """The replies' tokens, and their rate after the first."""
    with generator.submit(prompt, replace(sampling, n=batch)) as request:
        first = next(request)
        start = time.perf_counter()
        replies = [reply.token_ids for reply in request.result().replies]
        seconds = time.perf_counter() - start
    return [[*first.token_ids, *replies[0]], *replies[1:]], sum(map(len, replies)) / seconds


def require_same(generator, prompt, sampling, ours, plain):
    """Returns how many replies part at a near tie. Sampled ones may also part at a rounded cut."""
    parted = [(a, b) for a, b in zip(ours, plain, strict=True) if a != b]
    for a, b in parted if not sampling.temperature else ():
        at = next(at for at, pair in enumerate(zip(a, b, strict=True)) if pair[0] != pair[1])
        logits = generator.logits(generator.encode(prompt) + a[:at])[-1]
        assert abs(logits[a[at]] - logits[b[at]]) < 0.1 * logits.std()
    return len(parted)


def compare(drafting, plain, prompt, sampling, batch, repeats, timing):
    for generator in (drafting, plain):
        decode(generator, prompt, replace(sampling, max_tokens=8), batch)
    before, rates = drafting.statistics(), []
    with timing():
        for _ in range(repeats):
            (ours, rate), (expected, base) = (
                decode(generator, prompt, sampling, batch) for generator in (drafting, plain)
            )
            rates.append((rate, base))
    parted = require_same(plain, prompt, sampling, ours, expected)
    after, (rate, base) = drafting.statistics(), np.median(rates, 0)
    drafts = after.draft_tokens - before.draft_tokens
    accepted = after.accepted_draft_tokens - before.accepted_draft_tokens
    return (
        f"{rate:8,.1f} tokens/s, {base:8,.1f} without ({rate / base:.2f}x; first pass "
        f"{rates[0][0] / base:.2f}x); {accepted} of {drafts} drafts accepted; {parted} replies part"
    )


def main(arguments=None, timing=contextlib.nullcontext):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args(arguments)
    limits = Limits(
        max_sequences=max(options.batch),
        state_bytes=(256 << 20) * max(options.batch),
        cache_bytes=0,
    )
    model = options.export, options.device, options.threads
    with (
        Generator(*model, limits=limits) as drafting,
        Generator(*model, limits=replace(limits, draft_tokens=0)) as plain,
    ):
        for batch in options.batch:
            for name, case in cases_for(plain).items():
                if name in (options.only or [name]):
                    line = compare(drafting, plain, *case, batch, options.repeats, timing)
                    print(f"{name:11} x{batch:<2} {line}", flush=True)


if __name__ == "__main__":
    main()
