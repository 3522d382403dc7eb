"""Reading Qwen3.5's prediction head, against its float64 formula."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from ssmrt.custom_ops import references_only
from ssmrt.export.checkpoint.graph import step
from ssmrt.models import CheckpointError, load
from ssmrt.models.loading import find_checkpoint
from ssmrt.models.prediction_head import read_prediction_head
from tests.models import tiny_heads, tiny_transformers
from tests.models.draws import token_ids


def read(folder):
    return read_prediction_head(find_checkpoint(folder), load(folder))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_5_moe-text"])
def test_the_head_computes_its_formula_over_several_steps(name, tmp_path):
    weights, head = tiny_heads.save(name, tmp_path), read(tmp_path).double()
    tokens = token_ids(1, 70)[0]
    states = torch.randn(70, 32, dtype=torch.float64, generator=torch.manual_seed(0))
    pools = {f"past.{s.name}": torch.zeros(2, *s.shape).double() for s in head.state_specs()}
    logits = []
    for start, end in ((0, 66), (66, 67), (67, 70)):
        indices = {"offsets": [0, end - start], "slots": [0], "past_lengths": [start]}
        indices |= {"logit_rows": range(end - start), "block_table": [[1, 0]]}
        feeds = {key: torch.tensor(value, dtype=torch.int32) for key, value in indices.items()}
        feeds |= {"input_ids": tokens[start:end], "token_states": states[start:end]}
        with references_only():
            results = step(head, feeds | pools)
        logits.append(results.pop("logits"))
        pools = {key.replace("present", "past"): pool for key, pool in results.items()}
    expected, _ = tiny_heads.run(weights, states, tokens)
    torch.testing.assert_close(torch.cat(logits), expected, rtol=0, atol=1e-5)


def test_a_checkpoint_without_a_head_has_none_and_a_partial_one_is_named(tmp_path):
    tiny_transformers.save("qwen3_5-text", tmp_path)
    assert read(tmp_path) is None
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.ones(32, 64)}, file)
    with pytest.raises(CheckpointError, match=r"'mtp\.layers\.0\..* is missing"):
        read(tmp_path)
