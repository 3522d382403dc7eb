"""What verifying drafts costs, against a plain decode step. Both wait for their samples.

python -m benchmarks.verify_steps EXPORT... [--devices D...] [--batch N] [--drafts N...]

Every draft is kept, which leaves the most entries in the ring for the next step to replay.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.batch_steps import Chunk, Steps

PROMPT, WARM_UP, STEPS, VOCABULARY = 64, 6, 18, 256
TOLERANCE = 0.1  # relative, between two bf16 runs of a model with random weights


def open_steps(export, device, batch, threads):
    longest = PROMPT + 16 * (WARM_UP + STEPS)
    steps = Steps(export / "model.onnx", device, batch, longest, threads)
    text = np.random.default_rng(0).integers(VOCABULARY, size=PROMPT).tolist()
    steps.logits([Chunk(0, 0, text[:-5])])
    steps.logits([Chunk(0, PROMPT - 5, [*text[-5:-2], 0, 0], drafts=4)])
    found = steps.logits([Chunk(0, PROMPT - 2, text[-2:], drafts=1)])[0][-1]
    expected = steps.logits([Chunk(0, 0, text)])[0][0]
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    if not error < TOLERANCE:
        raise SystemExit(f"{export}: the logits after drafts are {error:.1e} from a prefill's")
    return steps


def step_seconds(steps, drafts):
    """The median of the means of nine steps, as one in nine may write the state."""
    batch, length = len(steps.pages), 1 + drafts
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=(batch, PROMPT)).tolist()
    steps.logits([Chunk(slot, 0, tokens[slot]) for slot in range(batch)])
    runs = [
        steps.prepare(
            [Chunk(s, PROMPT + at * length, tokens[s][:length], drafts) for s in range(batch)]
        )
        for at in range(WARM_UP + STEPS)
    ]
    times = [time.perf_counter()]
    for run in runs:
        run()
        times.append(time.perf_counter())
    ends = np.array(times[WARM_UP:])
    return statistics.median(ends[9:] - ends[:-9]) / 9


def report(title, steps, drafts):
    plain = step_seconds(steps, 0)
    verifying = {count: step_seconds(steps, count) for count in drafts}
    cases = (f"{n} drafts {1e6 * s:,.0f} us ({s / plain:.2f}x)" for n, s in verifying.items())
    print(f"{title}: plain {1e6 * plain:,.0f} us; {'; '.join(cases)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", nargs="+", type=Path)
    parser.add_argument("--devices", nargs="+", default=["cpu"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--drafts", nargs="*", type=int, default=[1, 4, 7])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    for export in options.exports:
        for device in options.devices:
            steps = open_steps(export, device, options.batch, options.threads)
            report(f"{export} on {device}, batch {options.batch}", steps, options.drafts)


if __name__ == "__main__":
    main()
