"""What HTTP costs one stream, and what batching gives many.

python -m benchmarks.serving EXPORT
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.serving_process import events, serve
from ssmrt.runtime import Generator, Limits, Sampling

PROMPT_TOKENS = 8


def prompt(client):
    return [1 + client * PROMPT_TOKENS + position for position in range(PROMPT_TOKENS)]


def timed(run):
    start = time.perf_counter()
    replies = run()
    return replies, sum(map(len, replies)) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--state", default="fp32")
    parser.add_argument("--cache", action="store_true", help="leave the server's prefix cache on")
    options = parser.parse_args()
    flags = [
        "--state-dtype",
        options.state,
        "--draft-tokens",
        0,
        *([] if options.cache else ["--cache-mib", 0]),
    ]
    sampling = Sampling(max_tokens=options.tokens, temperature=0, ignore_end_tokens=True)
    body = {"max_tokens": options.tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}

    with (
        serve(options.export, "--device", options.device, *flags) as server,
        Generator(
            options.export,
            options.device,
            limits=Limits(cache_bytes=0, draft_tokens=0, state_dtype=options.state),
        ) as generator,
        ThreadPoolExecutor(options.clients) as pool,
    ):

        def direct():
            return [[t for chunk in generator.stream(prompt(0), sampling) for t in chunk.token_ids]]

        def together():
            prompts = [prompt(client) for client in range(options.clients)]
            return [result.token_ids for result in generator.generate(prompts, sampling)]

        def over_http(client):
            with server.send({**body, "prompt": prompt(client)}) as connection:
                chunks = events(connection.getresponse())
                return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]

        runs = {
            "Generator, one stream": direct,
            f"Generator, {options.clients} at once": together,
            "HTTP, one stream": lambda: [over_http(0)],
            f"HTTP, {options.clients} streams": lambda: list(
                pool.map(over_http, range(options.clients))
            ),
        }
        generator.warm_up()  # as the server does
        rates = {name: [] for name in runs}
        [expected], is_fp32 = direct(), generator.metadata.dtype == "fp32"
        for _ in range(1 + options.rounds):  # in turn, so that a noisy moment hits them all
            for name, run in runs.items():
                time.sleep(0.2)  # the other process's idle threads spin for a moment
                replies, rate = timed(run)
                # In 16 bits, the rounding that a batch brings soon changes a random model's text.
                same = options.tokens if len(replies) == 1 or is_fp32 else 1
                assert replies[0][:same] == expected[:same]
                assert {len(reply) for reply in replies} == {options.tokens}
                rates[name].append(rate)

    own, batched, one, many = (statistics.median(each[1:]) for each in rates.values())
    for name, (_warm_up, *each) in rates.items():
        print(
            f"{name:24}{statistics.median(each):8.1f} tokens/s ({min(each):.1f} to {max(each):.1f})"
        )
    print(f"HTTP reaches {one / own:.1%} of Generator alone, and {many / batched:.1%} together")
    print(f"The clients together get {many / one:.2f}x one")


if __name__ == "__main__":
    main()
