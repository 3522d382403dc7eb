"""Many mixed requests, a tenth of them dropped midway: right replies, free slots, flat memory.

python -m benchmarks.serving_soak EXPORT    (a small model with the byte tokenizer)
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import serving_soak_agents as agents
from benchmarks.serving_process import events, serve, with_tool_template
from ssmrt.runtime import Generator, Limits, Sampling

LONGEST_REPLY = 16
TIE = 1e-3  # two log-probabilities this close may swap places by rounding
AGENTS_SHARE = 0.3
ROUNDS = 10
GROWTH_MIB = 8  # allowed over the second half of the run


def make_prompts(count=300):
    """Pieces of Python source, a third of them behind one of three shared openings."""
    source, draw = Path(argparse.__file__).read_bytes(), random.Random(0)

    def piece(length):
        start = draw.randrange(len(source) - length)
        return source[start : start + length].decode("ascii", "ignore")

    openings = [piece(150) for _ in range(3)] + [""] * 6
    return [draw.choice(openings) + piece(draw.randint(1, 60)) for _ in range(count)]


def compare(tokens, solo):
    for token, alone in zip(tokens, solo.logprobs, strict=False):
        if token != alone.token_id:
            near = [other.token_id for other in alone.top if alone.logprob - other.logprob < TIE]
            return "tie" if token in near else "WRONG"
    return "equal"


def drop(server, path, body, draw):
    """Hangs up on a long request: while it waits, in its prompt, or some tokens in."""
    with server.send(body, path) as connection:
        if body["stream"] and draw.random() < 0.7:
            with connection.getresponse() as response:
                for _ in zip(range(draw.randint(1, 8)), events(response), strict=False):
                    pass
        else:
            time.sleep(draw.random() * 0.05)
    return "dropped"


def agent_request(server, solos, chat_solos, number, draw):
    text, count = draw.choice(list(chat_solos)), draw.randint(1, LONGEST_REPLY)
    if number % 10 == 0:
        return drop(server, *agents.dropped_request(text, draw), draw)
    match draw.randrange(3):
        case 0:
            return agents.forced_call(server, text, draw)
        case 1:
            tokens = agents.through_states(server, text, count, number)
            verdict = compare(tokens, solos[text]) if len(tokens) == count else "WRONG"
            return "state" if verdict == "equal" else verdict
    reply = agents.chat_reply(server, text, count, draw).encode()
    verdict = compare(reply, chat_solos[text]) if len(reply) == count else "WRONG"
    return "chat" if verdict == "equal" else verdict


def one_request(server, solos, chat_solos, number):
    draw = random.Random(number)
    if draw.random() < AGENTS_SHARE:
        return agent_request(server, solos, chat_solos, number, draw)
    prompts = draw.sample(list(solos), draw.choice([1, 1, 1, 2]))
    body = {
        "prompt": prompts if draw.random() < 0.7 else [list(text.encode()) for text in prompts],
        "max_tokens": draw.randint(1, LONGEST_REPLY),
        "n": draw.choice([1, 1, 1, 2]),
        "temperature": draw.choice([0, 0, 0, 0.9]),
        "logprobs": draw.choice([None, None, None, 2]),
        "echo": draw.random() < 0.05,
        "stream": draw.random() < 0.5,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    if number % 10 == 0:
        return drop(server, "/v1/completions", body | {"max_tokens": 100_000}, draw)
    if number % 100 == 1:
        with server.send({**body, "prompt": [[1], [10**6]]}) as connection:
            return "refused" if connection.getresponse().status == 400 else "WRONG"

    replies = [[] for _ in range(len(prompts) * body["n"])]
    with server.send(body) as connection:
        response = connection.getresponse()
        for event in events(response) if body["stream"] else [json.load(response)]:
            for choice in event["choices"]:
                replies[choice["index"]] += choice["token_ids"]
    if {len(reply) for reply in replies} != {body["max_tokens"]}:
        return "WRONG"
    if body["temperature"]:
        return "sampled"
    verdicts = {compare(r, solos[prompts[i // body["n"]]]) for i, r in enumerate(replies)}
    return min(verdicts, key=["WRONG", "tie", "equal"].index)


def in_use(server):
    """Slots, waiting requests and pages, once they are free or after ten seconds."""
    for _ in range(100):
        now = server.metrics()
        used = [now[f"ssmrt_{name}"] for name in ("slots_used", "requests_waiting", "pages_used")]
        if not any(used):
            break
        time.sleep(0.1)
    return used


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=24)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak(with_tool_template(options.export, Path(folder)), options)


def soak(export, options):
    greedy = Sampling(max_tokens=LONGEST_REPLY, temperature=0, ignore_end_tokens=True, logprobs=3)
    with Generator(export, "cpu", 1, limits=Limits(cache_bytes=0)) as alone:
        solos = {prompt: alone.generate(prompt, greedy) for prompt in make_prompts()}
        chat_solos = {
            text: alone.generate(agents.chat_of(text), greedy) for text in list(solos)[:100]
        }

    # More clients than slots, and a cache too small for the prompts, so that both churn.
    limits = ("--device", "cpu", "--threads", 1, "--slots", 16, "--cache-mib", 16)
    verdicts, memory, each = Counter(), [], options.requests // ROUNDS
    with serve(export, *limits) as server, ThreadPoolExecutor(options.clients) as pool:
        for first in range(0, each * ROUNDS, each):
            numbers = range(first, first + each)
            verdicts.update(pool.map(lambda n: one_request(server, solos, chat_solos, n), numbers))
            used, process = in_use(server), psutil.Process(server.pid)
            memory.append(process.memory_info().rss / 2**20)
            print(
                f"{first + each:6} requests {memory[-1]:7.1f} MiB {process.num_fds():3} files",
                dict(verdicts),
                flush=True,
            )
            assert not verdicts["WRONG"] and not any(used), used
        totals = server.metrics()
        kept = [state["name"] for state in server.call("/v1/states")["data"]]
        assert kept and all(name.startswith("kept-") for name in kept), kept
    hits, tokens = totals["ssmrt_cache_hits"], totals["ssmrt_generated_tokens"]
    print(f"{hits:.0f} cache hits, {tokens:.0f} tokens")
    assert memory[-1] - memory[ROUNDS // 2 - 1] < GROWTH_MIB, "memory is not flat"


if __name__ == "__main__":
    main()
