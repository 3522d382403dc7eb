"""Embeddings over HTTP from many clients, against sentence-transformers in this process.

python -m benchmarks.embeddings EXPORT [--source sentence-transformers/all-MiniLM-L6-v2]

The clients, the server and the peer all share this process's cores.
"""

import argparse
import asyncio
import base64
import json
import os
import statistics
import time

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.serving_process import serve
from ssmrt.export.checkpoint.probe_text import PASSAGES

BATCH = 32


def mixed_texts(count, median_words):
    """From a few words to a long paragraph, with log-normal lengths."""
    random, words = np.random.default_rng(0), " ".join(PASSAGES).split()
    lengths = np.clip(random.lognormal(np.log(median_words), 0.9, count), 2, 200).astype(int)
    return [" ".join(np.roll(words, -random.integers(len(words)))[:n]) for n in lengths]


async def over_http(port, texts, clients, per_request):
    """Each client keeps its connection, and sends its next request when the last is answered."""
    vectors, starts = [None] * len(texts), iter(range(0, len(texts), per_request))

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for start in starts:
            asked = {"input": texts[start : start + per_request], "encoding_format": "base64"}
            body = json.dumps(asked).encode()
            head = f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
            writer.write(f"{head}\r\n\r\n".encode() + body)
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            size = int(headers.partition(b"content-length: ")[2].partition(b"\r")[0])
            for entry in json.loads(await reader.readexactly(size))["data"]:
                vectors[start + entry["index"]] = base64.b64decode(entry["embedding"])
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return np.frombuffer(b"".join(vectors), "<f4").reshape(len(texts), -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("--source", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=1024)
    parser.add_argument("--median-words", type=int, default=25)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--unsorted", action="store_true", help="also time the peer without its sort by length"
    )
    options = parser.parse_args()
    threads = len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)
    texts = mixed_texts(options.texts, options.median_words)
    peer = SentenceTransformer(options.source, device="cpu")
    tokens = peer.preprocess(texts)["attention_mask"].sum(1)
    print(
        f"{len(texts)} texts of {tokens.min()} to {tokens.max()} tokens, "
        f"{tokens.float().mean():.0f} on average; {threads} threads"
    )

    def as_they_come():
        starts = range(0, len(texts), BATCH)
        return np.concatenate([peer.encode(texts[s : s + BATCH], batch_size=BATCH) for s in starts])

    with serve(options.export, "--device", "cpu", "--threads", threads) as server:

        def ours(texts, per_request):
            return lambda: asyncio.run(over_http(server.port, texts, options.clients, per_request))

        runs = {
            "sentence-transformers, all in one call": lambda: peer.encode(texts, batch_size=BATCH),
            **({f"the same, {BATCH} texts a call": as_they_come} if options.unsorted else {}),
            "ssmrt, 1 text a request": ours(texts, 1),
            "ssmrt, 8 texts a request": ours(texts, 8),
        }
        few = texts[: 2 * BATCH]
        np.testing.assert_allclose(ours(few, 1)(), peer.encode(few, batch_size=BATCH), atol=1e-5)
        rates, results = {name: [] for name in runs}, []
        for _ in range(options.rounds):
            for name, run in runs.items():
                start = time.perf_counter()
                results.append(run())
                rates[name].append(len(texts) / (time.perf_counter() - start))
                np.testing.assert_allclose(results[-1], results[0], atol=1e-5)

    baseline = statistics.median(next(iter(rates.values())))
    for name, each in rates.items():
        rate, spread = statistics.median(each), f"{min(each):.0f} to {max(each):.0f}"
        print(f"{name:40}{rate:7.1f} texts/s ({spread}) {rate / baseline:5.2f}x")


if __name__ == "__main__":
    main()
