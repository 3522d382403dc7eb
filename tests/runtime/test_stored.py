"""Every release must open what earlier ones wrote. Never rewrite a folder of stored/; add one.

0.1 holds exports of a transformers Bamba with random weights (one Mamba-2 layer, one attention
layer) and their states after 16 tokens. The fp32 logits in expected.npz are transformers' own,
and the int4 logits those of that release's portable bodies. stream.onnx is a dilated convolution
and a Mamba layer, exported with `stream=True`; stream.npz has PyTorch's results for a whole signal.

0.2 holds the first exports with checksums: a Mamba-2 with a tokenizer, and a module whose weights
are inline. Their expected results are those of transformers and of PyTorch. conditions.onnx has the
first module metadata: it adds `arange(32).view(8, 4)[:length]` to its input. stream.onnx is the
first stream that buffers and flushes; test_stream.py runs it. repacked.onnx has the first bodies
that name their repacked weights, on an int8 linear layer and int4 experts; repacked.npz has the
references' result. head/ is the first export with a prediction head, a Qwen3.5 with random weights;
head.npz has the head's weights, and provider/test_prediction_head.py runs it. narrow/ is the first
default export that keeps bf16 weights, and directions.onnx has the first scans in several
directions: a VMamba block and a Vim.
"""

from pathlib import Path

import numpy as np
import pytest

from ssmrt.runtime import Generator, InputError, Sampling, Session, State

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("release", ["0.1"])
@pytest.mark.parametrize("device", ["cpu", "cpu:nodes", "portable"])
@pytest.mark.parametrize(("name", "tolerance"), [("fp32", 1e-4), ("int4", 5e-2)])
def test_an_earlier_export_and_its_saved_state_still_run(release, device, name, tolerance):
    stored = np.load(STORED / release / "expected.npz")
    tokens, expected = stored["input_ids"].tolist(), stored[name]
    state = State.load(STORED / release / f"{name}.state")
    with Generator(STORED / release / name, device, 1) as generator:
        logits = generator.logits(tokens)
        resumed = generator.generate(
            tokens[16:18], Sampling(max_tokens=1, logprobs=64), state=state
        )
    assert np.linalg.norm(logits - expected) < tolerance * np.linalg.norm(expected)

    assert resumed.usage.cached_tokens == 15  # a state leaves its last token unread
    top = {each.token_id: each.logprob for each in resumed.logprobs[0].top}
    found = np.array([top[token] for token in range(64)])
    error = found - found.mean() - (expected[17] - expected[17].mean())
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected[17])


@pytest.mark.parametrize("device", ["cpu", "cpu:nodes", "portable"])
def test_a_stream_from_0_1_still_runs_in_pieces(device):
    stored = np.load(STORED / "0.1" / "stream.npz")
    stream = Session(STORED / "0.1" / "stream.onnx", device, 1).stream()
    for cuts in ([3, 6, 9], [1, 2]):
        runs = [stream.run({"x": piece}) for piece in np.split(stored["x"], cuts, axis=1)]
        joined = np.concatenate([run["output"] for run in runs], 1)
        np.testing.assert_allclose(joined, stored["output"], atol=1e-6)
        np.testing.assert_allclose(runs[-1]["last"], stored["last"], atol=1e-6)
        assert list(stream.state) == ["past.0.conv", "past.1.conv", "past.2.ssm"]
        stream.reset()


@pytest.mark.parametrize("device", ["cpu", "cpu:nodes", "portable"])
def test_exports_with_checksums_still_run(device):
    stored = np.load(STORED / "0.2" / "expected.npz")
    with Generator(STORED / "0.2" / "fp32", device, 1) as generator:
        logits = generator.logits(str(stored["text"]))
    y = Session(STORED / "0.2" / "module.onnx", device, 1).run({"x": stored["x"]})["y"]
    np.testing.assert_allclose(logits, stored["logits"], atol=1e-4)
    np.testing.assert_allclose(y, stored["y"], atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_bodies_with_repacked_weights_still_run(device):
    feeds = dict(np.load(STORED / "0.2" / "repacked.npz"))
    expected = feeds.pop("y")
    y = Session(STORED / "0.2" / "repacked.onnx", device, 1).run(feeds)["y"]
    assert np.linalg.norm(y - expected) < 3e-2 * np.linalg.norm(expected)


@pytest.mark.parametrize("device", ["cpu", "cpu:nodes", "portable"])
def test_bf16_weights_under_fp32_arithmetic_still_run(device):
    stored = np.load(STORED / "0.2" / "narrow.npz")
    with Generator(STORED / "0.2" / "narrow", device, 1) as generator:
        logits = generator.logits(stored["input_ids"].tolist())
    np.testing.assert_allclose(logits, stored["logits"], atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cpu:nodes", "portable"])
def test_scans_in_several_directions_still_run(device):
    stored = np.load(STORED / "0.2" / "directions.npz")
    y = Session(STORED / "0.2" / "directions.onnx", device, 1).run({"x": stored["x"]})["y"]
    np.testing.assert_allclose(y, stored["y"], atol=1e-5)


def test_a_stored_module_keeps_its_conditions_and_its_independent_rows():
    session = Session(STORED / "0.2" / "conditions.onnx", "cpu", 1)
    assert session.module_metadata.independent_rows
    y = session.run({"x": np.zeros((1, 8, 4))})["output"]
    assert y.ravel().tolist() == list(range(32))
    with pytest.raises(InputError, match="length <= 8"):
        session.run({"x": np.zeros((1, 9, 4))})


def test_a_new_export_has_the_fingerprint_that_0_1_gave_it(exported):
    """So a state that was saved then also opens after the checkpoint is exported again."""
    with Generator(exported("mamba2"), "cpu", 1) as generator:
        assert generator.metadata.fingerprint.startswith("99f8253919e31719c2ed86fda64f36e0")
