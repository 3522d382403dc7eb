"""What tools on offer cost a stream, and how soon a question on a saved document is answered.

python -m benchmarks.serving_agents EXPORT    (any language model with a tokenizer)
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.serving_process import WEATHER, events, serve, with_tool_template

QUESTION_TOKENS, SHORT_PROMPT_TOKENS = 16, 100


def stream(server, path, body):
    """The reply's tokens, and the seconds to its first and to its last."""
    body = body | {"temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True}
    start, tokens, times = time.perf_counter(), [], []
    with server.send(body, path) as connection:
        for event in events(connection.getresponse()):
            if ids := event["choices"][0]["token_ids"]:
                tokens += ids
                times.append(time.perf_counter() - start)
    return tokens, times[0], times[-1]


def in_turn(cases, rounds):
    """Each case's figures. The order is shuffled, so that a noisy moment hits them all."""
    figures, draw = {name: [] for name in cases}, random.Random(0)
    for _ in range(1 + rounds):
        for name in draw.sample(list(cases), len(cases)):
            figures[name].append(cases[name]())
    return {name: each[1:] for name, each in figures.items()}


def report(figures, unit):
    first = next(iter(figures.values()))
    for name, each in figures.items():
        ratio = statistics.median(own / base for own, base in zip(each, first, strict=True))
        low, median, high = statistics.quantiles(each, n=4)
        print(f"{name:44}{median:9.2f} {unit} (quartiles {low:.2f}, {high:.2f})  {ratio:.3f}x")


def tools_on_offer(server, count, rounds):
    """The plain chat has the tools' text as a message, so all three write the same reply."""
    question = {"role": "user", "content": "def read(self, path):"}
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    listed = {"role": "system", "content": WEATHER["function"]["name"]}
    bodies = {
        "A plain chat": {"messages": [listed, question]},
        "With tools": {"messages": [question], "tools": [WEATHER]},
        "With strict tools": {"messages": [question], "tools": [strict]},
    }
    replies = set()

    def rate(body):
        tokens, _, seconds = stream(server, "/v1/chat/completions", body | {"max_tokens": count})
        replies.add(tuple(tokens))
        assert len(replies) == 1 and len(tokens) == count
        return count / seconds

    report(in_turn({n: lambda b=b: rate(b) for n, b in bodies.items()}, rounds), "tokens/s")


def saved_document(server, length, rounds):
    draw = random.Random(0)

    def text(count):
        return [draw.randrange(97, 123) for _ in range(count)]

    def first_token(path, **body):
        return 1e3 * stream(server, path, body | {"max_tokens": 1})[1]

    start = text(1000)
    server.call("/v1/states", {"name": "check", "prompt": start})
    whole, resumed = (
        stream(server, "/v1/completions", body | {"max_tokens": 4})[0]
        for body in ({"prompt": [*start, 97]}, {"prompt": [97], "state": "check"})
    )
    assert whole == resumed
    began = time.perf_counter()
    card = server.call("/v1/states", {"name": "document", "prompt": text(length)})
    print(f"Read {card['tokens']} tokens in {time.perf_counter() - began:.1f} s")

    def chat():
        question = {"role": "user", "content": bytes(text(QUESTION_TOKENS)).decode()}
        return first_token("/v1/chat/completions", messages=[question], state="document")

    def completion(count, **more):
        return lambda: first_token("/v1/completions", prompt=text(count), **more)

    cases = {
        f"A new prompt of {SHORT_PROMPT_TOKENS} tokens": completion(SHORT_PROMPT_TOKENS),
        f"{QUESTION_TOKENS} tokens on the document": completion(QUESTION_TOKENS, state="document"),
        f"{SHORT_PROMPT_TOKENS} tokens on the document": completion(
            SHORT_PROMPT_TOKENS, state="document"
        ),
        "A chat's question on the document": chat,
    }
    report(in_turn(cases, rounds), "ms to the first token")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--document", type=int, default=100_000, help="0 leaves that part out")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    flags = [
        "--device",
        options.device,
        *(["--threads", options.threads] if options.threads else []),
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(with_tool_template(options.export, Path(folder)), *flags) as server,
    ):
        tools_on_offer(server, options.tokens, options.rounds)
        if options.document:
            saved_document(server, options.document, options.rounds)


if __name__ == "__main__":
    main()
