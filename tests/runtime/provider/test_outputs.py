"""A step's named outputs, and skipping the head when no logits are wanted."""

import contextlib
import json

import numpy as np
import onnx
import pytest
import torch

from ssmrt import models
from ssmrt.runtime import InputError, Limits, Sampling
from ssmrt.runtime.engine.local import LocalEngine
from ssmrt.runtime.format.model_file import read_model_file
from tests.runtime.provider.graphs import assert_close
from tests.runtime.test_stored import STORED

IDS = np.random.default_rng(0).integers(64, size=70).tolist()


def engine(folder, device, trace_folder=None, **limits):
    file = read_model_file(folder)
    return contextlib.closing(
        LocalEngine(file, device, 1, Limits(**limits), trace_folder=trace_folder)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2)])
def test_hidden_states_are_pytorchs_while_another_sequence_decodes(
    dtype, tolerance, device, exported, checkpoint
):
    model = models.load(checkpoint("hybrid"))
    with torch.no_grad():
        hidden = model.embed(torch.tensor([IDS]))
        for block in model.blocks:
            hidden, _ = block(hidden)
        expected = model.norm.after_adding(hidden.update, hidden.residual)[0][0].numpy()
    greedy = Sampling(max_tokens=30, temperature=0)
    with engine(exported("hybrid", dtype), device, step_tokens=23, cache_bytes=0) as ours:
        alone = ours.submit("def ", greedy).result().token_ids
        assert_close([ours.forward(IDS, "hidden_states")], [expected], tolerance)
        beside = ours.submit("def ", greedy)
        assert_close([ours.forward(IDS, "hidden_states")], [expected], tolerance)
        assert beside.result().token_ids == alone or dtype == "bf16"


def test_the_head_of_a_stored_export_turns_its_hidden_states_into_its_logits(device):
    folder = STORED / "0.1" / "fp32"
    graph = onnx.load(folder / "model.onnx").graph
    head = next(node for node in graph.node if "logits" in node.output)
    [weight] = (onnx.numpy_helper.to_array(t) for t in graph.initializer if t.name == head.input[1])
    with engine(folder, device) as ours, engine(folder, "portable") as portable:
        assert_close([ours.forward(IDS, "hidden_states") @ weight.T], [portable.logits(IDS)], 1e-4)


@pytest.mark.parametrize("name", ["fp32", "int4"])
def test_a_step_that_wants_no_logits_skips_the_head(name, device, tmp_path):
    with engine(STORED / "0.1" / name, device, tmp_path, step_tokens=35) as ours:
        ours.logits(IDS[:35])
        ours.forward(IDS[:35], "hidden_states")
        ours.submit(IDS, Sampling(max_tokens=1)).result()
    runs = [json.loads(line) for line in (tmp_path / "steps").read_text().splitlines()]
    whole, headless, first_chunk, last_chunk = ([span[0] for span in run] for run in runs[-4:])
    assert whole == last_chunk and whole[: len(headless)] == headless
    assert {"Linear", "QuantizedLinear"} & set(whole[len(headless) :])
    assert len(first_chunk) < len(headless) and "CachedAttention" in first_chunk


@pytest.mark.parametrize(
    ("device", "has"), [("cpu", "logits, hidden_states"), ("portable", "logits")]
)
def test_an_unknown_output_is_refused_with_those_that_there_are(device, has):
    with (
        engine(STORED / "0.1" / "fp32", device) as ours,
        pytest.raises(InputError, match=f"{has}$"),
    ):
        ours.forward(IDS, "embeddings")
