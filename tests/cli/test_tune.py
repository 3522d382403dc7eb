"""Tuning, in processes of its own: the library reads its switch and its cache once."""

import json
import os
import subprocess
import sys

import pytest

SMALL = ["--device", "cpu", "--threads", "1", "--batch", "2"]


@pytest.fixture(scope="module")
def start(exported):
    """Starts a Python process on a cache folder. MODEL among the arguments is the export."""

    def start(cache, *arguments, tuning="on", program="from ssmrt.cli.main import main; main()"):
        words = [exported("mamba2") if word == "MODEL" else word for word in arguments]
        return subprocess.Popen(
            [sys.executable, "-c", program, *words],
            env=os.environ | {"SSMRT_CACHE": str(cache), "SSMRT_TUNING": tuning},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


def finish(process):
    out, err = process.communicate(timeout=300)
    return process.returncode, out, err


def kernels(process):
    status, out, err = finish(process)
    assert status == 0, err
    return {(each["op"], each["bucket"]): each for each in json.loads(out)["kernels"]}


def lines(cache):
    [file] = cache.iterdir()
    return file, [line for line in file.read_text().splitlines() if line]


def checksum(record):
    value = 0xCBF29CE484222325
    for byte in record.encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value


@pytest.fixture(scope="module")
def tuned(start, tmp_path_factory):
    """A cache that two processes wrote at once, and what one of them reported."""
    cache = tmp_path_factory.mktemp("cache")
    first, second = (start(cache, "tune", "MODEL", *SMALL, "--json") for _ in range(2))
    report = kernels(first)
    assert report.keys() == kernels(second).keys()
    return cache, report


def test_two_writers_leave_whole_lines_and_every_candidate_is_right(tuned):
    cache, report = tuned
    records = [line.split("\t", 1) for line in lines(cache)[1]]
    assert all(int(stated) == checksum(record) for stated, record in records)
    assert len({record.split("\t")[0] for _, record in records}) == len(report) > 20
    for choice in report.values():
        assert choice["tuned"]
        assert choice["gain"] >= 1
        assert all(each["declined"] or each["nanoseconds"] for each in choice["candidates"])


ENGINE = """
import dataclasses, json, sys
import numpy as np
from ssmrt.runtime import Generator, Limits, Sampling
from ssmrt.runtime.engine.runners.native import NativeRunner
from ssmrt.runtime.native.kernel_log import logging_kernels

submit, seen = NativeRunner.submit, []
def logged(runner, step):
    with logging_kernels(tune=False) as log:
        submitted = submit(runner, step)
    seen.extend(map(dataclasses.asdict, log.choices))
    return submitted
NativeRunner.submit = logged

random = np.random.default_rng(0)
generator = Generator(sys.argv[1], "cpu", 1, limits=Limits(max_sequences=int(sys.argv[2])))
prompts = [random.integers(128, size=int(2 ** random.uniform(0, 9.5))) for _ in range(20)]
generator.generate(prompts, [Sampling(max_tokens=1 + n % 5) for n in range(20)])
print(json.dumps({"kernels": seen}))
"""


def test_the_engine_meets_tuned_buckets_and_never_tunes_inside_a_request(start, tuned):
    before = lines(tuned[0])[1]
    usual, wider = (kernels(start(tuned[0], "MODEL", n, program=ENGINE)) for n in ("2", "8"))
    assert len(usual) > 8
    assert all(choice["tuned"] for choice in usual.values())
    assert not all(choice["tuned"] for choice in wider.values())
    assert lines(tuned[0])[1] == before


def test_a_damaged_cache_loses_only_its_damaged_lines(start, tuned, tmp_path):
    file, good = lines(tuned[0])
    kept = [line for line in good if "length<=256" not in line]
    cut = [line[:-3] for line in good if "length<=256" in line]
    (tmp_path / file.name).write_bytes(b"\xff\0junk\n" + "\n".join(kept + cut).encode())
    shown = kernels(start(tmp_path, "inspect", "MODEL", *SMALL, "--json"))
    scans = {bucket: each["tuned"] for (op, bucket), each in shown.items() if op == "SSDScan"}
    assert {("length<=256" in bucket, tuned) for bucket, tuned in scans.items()} == {
        (True, False),
        (False, True),
    }


def test_a_wrong_kernel_is_dropped_and_reported(start, tuned, tmp_path):
    file, good = lines(tuned[0])
    (op, bucket), choice = next(
        item for item in tuned[1].items() if item[0][0] == "SSDScan" and "length<=256" in item[0][1]
    )
    key, *timings = next(line for line in good if f"{op} {bucket}\t" in line).split("\t")[1:]
    culprit = choice["heuristic"]
    others = [timing for timing in timings if not timing.startswith(f"{culprit}=")]
    record = "\t".join([key, f"{culprit}=wrong", *others])
    (tmp_path / file.name).write_text("\n".join([*good, f"{checksum(record)}\t{record}"]))

    status, out, err = finish(start(tmp_path, "tune", "MODEL", *SMALL))
    _, shown, _ = finish(start(tmp_path, "inspect", "MODEL", *SMALL))

    assert (status, "gain over the heuristic" in out) == (0, True)
    assert f"SSDScan's kernel {culprit} failed or differed" in err
    assert any(line.split()[:2] == [culprit, "dropped:"] for line in shown.splitlines())
    assert "chosen by tuning" in shown
    assert "declined: too small" in shown


WARM_UP = """
import sys
from ssmrt.runtime import Generator, Sampling

generator = Generator(sys.argv[1], "cpu", 1)
sampling = Sampling(max_tokens=300, temperature=0)
running = generator.submit("import os", sampling)
next(running)
generator.warm_up(float(sys.argv[2]))
assert running.result().text[:40] == generator.generate("import os", sampling).text[1:41]
assert generator.statistics().prompt_tokens == 18
"""


def test_warm_up_is_bounded_and_leaves_running_sequences_alone(start, tmp_path):
    counts = []
    for seconds in ("0", "200"):
        assert finish(start(tmp_path, "MODEL", seconds, program=WARM_UP)) == (0, "", "")
        counts.append(sum(": SSDScan " in line for line in lines(tmp_path)[1]))
    assert counts == [1, 8]


def test_pinning_uses_the_cache_and_adds_nothing(start, tuned):
    cache, before = tuned[0], lines(tuned[0])[1]
    assert finish(start(cache, "MODEL", "200", program=WARM_UP, tuning="pinned"))[0] == 0
    status, _, err = finish(start(cache, "tune", "MODEL", tuning="pinned"))
    assert (status, "SSMRT_TUNING=pinned forbids tuning" in err) == (2, True)
    assert lines(cache)[1] == before
    for tuning in ("pinned", "off"):
        shown = kernels(start(cache, "inspect", "MODEL", *SMALL, "--json", tuning=tuning))
        assert {choice["tuned"] for choice in shown.values()} == {tuning == "pinned"}


def test_an_unwritable_cache_fails_tune_but_only_warns_at_warm_up(start, tmp_path):
    (tmp_path / "file").touch()
    cache = tmp_path / "file" / "cache"  # unlike a read-only folder, this stops root too
    status, _, err = finish(start(cache, "tune", "MODEL", *SMALL[:-1], "1"))
    assert (status, err.count("\n"), "set SSMRT_CACHE" in err) == (2, 1, True)
    status, _, err = finish(start(cache, "MODEL", "0", program=WARM_UP))
    assert (status, "the tuning was not saved" in err) == (0, True)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_every_cuda_candidate_passes_its_check(start, exported, tmp_path, dtype):
    options = ["--device", "cuda", "--batch", "4", "--length", "512", "--json"]
    report = kernels(start(tmp_path, "tune", exported("hybrid", dtype), *options))
    assert {"SSDScan", "CachedAttention"} <= {op for op, _ in report}
    assert not [key for key, each in report.items() if any(c["wrong"] for c in each["candidates"])]
