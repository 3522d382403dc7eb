"""Reloads under load, over HTTP and gRPC: no request fails, none mixes two models, memory is flat.

python -m benchmarks.reload_soak EXPORT    (a language model)
"""

import argparse
import json
import os
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import psutil
import tritonclient.grpc as triton

from benchmarks.serving_process import TIMEOUT, events, serve

GROWTH_MIB = 16  # allowed over the second half of the run
STEPS = 6
ONE = np.ones((1, 1), np.float32)
GREEDY = {"prompt": "def read(self, ", "max_tokens": 8, "temperature": 0, "stream": True}


def write_counter(path, stride):
    """A streaming model that counts in strides, so each output shows which file made it."""
    text = f"""<ir_version: 10, opset_import: ["" : 21]>
    counter (float[batch, 1] x, float[batch, 1] "past.0.sum")
        => (float[batch, 1] y, float[batch, 1] "present.0.sum") {{
        stride = Constant<value_float = {stride}.0>()
        step = Mul(x, stride)
        y = Add(step, "past.0.sum")
        "present.0.sum" = Identity(y)
    }}"""
    onnx.save(onnx.parser.parse_model(text), path)


def count(client, sequence_id):
    """Runs one sequence, and returns its stride."""
    x, outputs = triton.InferInput("x", [1, 1], "FP32").set_data_from_numpy(ONE), []
    for step in range(STEPS):
        flags = {"sequence_start": step == 0, "sequence_end": step == STEPS - 1}
        result = client.infer("counter", [x], sequence_id=sequence_id, **flags)
        outputs.append(result.as_numpy("y").item())
        time.sleep(0.01)
    assert outputs == [outputs[0] * (step + 1) for step in range(STEPS)], outputs
    return outputs[0]


def complete(server):
    with server.send(GREEDY) as connection:
        return "".join(event["choices"][0]["text"] for event in events(connection.getresponse()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("--reloads", type=int, default=40)
    parser.add_argument("--clients", type=int, default=3, help="for each protocol")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        text_model, counter = Path(folder, "text"), Path(folder, "counter.onnx")
        shutil.copytree(options.export, text_model)
        write_counter(counter, 1)
        arguments = (text_model, counter, "--device", "cpu", "--threads", 1, "--grpc-port", 0)
        with (
            serve(*arguments, "--slots", 8) as server,
            triton.InferenceServerClient(server.output.readline().split()[-1]) as client,
            ThreadPoolExecutor(2 * options.clients) as pool,
        ):
            stop, expected, done, memory = threading.Event(), complete(server), Counter(), []

            def keep_counting(sequence_id):
                while not stop.is_set():
                    count(client, sequence_id)
                    done[sequence_id, "gRPC requests"] += STEPS

            def keep_completing(number):
                while not stop.wait(0.05):
                    assert complete(server) == expected
                    done[number, "completions"] += 1

            numbers = range(1, options.clients + 1)
            load = [
                pool.submit(work, n) for work in (keep_counting, keep_completing) for n in numbers
            ]
            try:
                for stride in range(2, options.reloads + 2):
                    write_counter(counter, stride)
                    (text_model / "model.onnx").touch()
                    os.kill(server.pid, signal.SIGHUP)
                    deadline = time.monotonic() + TIMEOUT
                    while count(client, "probe") != stride:
                        assert time.monotonic() < deadline, "the new model never served"
                    time.sleep(0.5)  # for the old models to be closed
                    process = psutil.Process(server.pid)
                    memory.append(process.memory_info().rss / 2**20)
                    print(f"{memory[-1]:7.1f} MiB {process.num_threads():3} threads", flush=True)
            finally:
                stop.set()
            for each in load:
                each.result()
    totals = Counter()
    for (_, kind), number in done.items():
        totals[kind] += number
    print(json.dumps(totals))
    quarter = max(len(memory) // 4, 1)
    growth = min(memory[-quarter:]) - min(memory[quarter : 2 * quarter])
    assert growth < GROWTH_MIB, "memory is not flat"


if __name__ == "__main__":
    main()
