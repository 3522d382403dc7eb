"""A saved state, from the file to the tokens that follow it."""

import json
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssmrt.runtime import Generator, InferenceError, InputError, Limits, Sampling, State
from tests.conftest import ROOT
from tests.fuzz.damage import cases, damaged_bytes, damaged_json, within_memory, works_or_raises

STORED = ROOT / "tests" / "runtime" / "stored" / "0.1"
WHOLE = (STORED / "fp32.state").read_bytes()
_END = 24 + int.from_bytes(WHOLE[12:20], "little")
HEADER, TENSORS = json.loads(WHOLE[24:_END]), WHOLE[_END:]


def sealed(header=HEADER, tensors=TENSORS, version=1, extra_length=0):
    """A file with a right checksum, whatever it holds."""
    text = json.dumps(header).encode()
    preamble = struct.pack("<IQI", version, len(text) + extra_length, zlib.crc32(text + tensors))
    return b"SSMRTSEQ" + preamble + text + tensors


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("state") / "state"


@pytest.fixture(scope="module")
def generator():
    with Generator(STORED / "fp32", "cpu", 1, limits=Limits(max_sequences=1)) as opened:
        yield opened


@cases(0.5)
@given(st.data())
def test_accidental_damage_is_always_noticed(path, data):
    content = damaged_bytes(data.draw, WHOLE)
    path.write_bytes(content)
    with works_or_raises(InputError), within_memory(1_000_000):
        State.load(path)
        assert content == WHOLE


@cases(2)
@given(st.data(), st.sampled_from(["header", "header", "layout", "layout", "tensors"]))
def test_a_false_state_is_refused_or_harms_only_its_own_request(path, generator, data, part):
    header, tensors = HEADER, TENSORS
    if part == "header":
        header = damaged_json(data.draw, HEADER)
    elif part == "layout":
        header = HEADER | {"tensors": damaged_json(data.draw, HEADER["tensors"])}
    else:
        tensors = damaged_bytes(data.draw, TENSORS)
    path.write_bytes(sealed(header, tensors))
    greedy = Sampling(max_tokens=2, temperature=0, ignore_end_tokens=True)
    prompt = [*HEADER["token_ids"], 1]
    expected = generator.generate(prompt, greedy).token_ids

    with works_or_raises((InputError, InferenceError) if part == "tensors" else InputError):
        with within_memory(2_000_000):
            state = State.load(path)
        assert state.nbytes == len(tensors)
        assert len(generator.generate([1], greedy, state=state).token_ids) == 2
    assert generator.generate(prompt, greedy).token_ids == expected


@pytest.mark.parametrize(
    "content",
    [
        sealed(version=0),
        sealed(tensors=TENSORS + b"\0"),
        sealed(HEADER | {"tensors": {}}, b"", extra_length=1),
        sealed(HEADER | {"tensors": {"x": ["float32", [2**62] * 200_000]}}),
        sealed(HEADER | {"token_ids": [-1] * 200_000}),
        sealed(HEADER | {"token_ids": [2**64]}),
    ],
    ids=["version", "tail", "header_length", "many_axes", "many_faults", "token"],
)
def test_a_checksum_does_not_excuse_a_malformed_file(path, content):
    path.write_bytes(content)
    with within_memory(4 * len(content) + 500_000), pytest.raises(InputError, match="malformed"):
        State.load(path)
