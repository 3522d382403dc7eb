import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from ssmrt.custom_ops import causal_conv1d, rms_norm
from ssmrt.export.tracing.trace import trace


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(600, 512, dtype=torch.bfloat16)
        self.head = nn.Linear(512, 600, bias=False, dtype=torch.bfloat16)
        self.head.weight = nn.Parameter(self.embedding.weight.data)
        self.log_filter = nn.Parameter(torch.randn(512, 4))

    def forward(self, ids, offsets, slots, past):
        x, total = rms_norm(self.embedding(ids), residual=self.embedding(ids).float())
        x, state = causal_conv1d(
            x, self.log_filter.exp(), None, past["conv"], offsets, slots, slots, activation="silu"
        )
        return self.head(rms_norm(x)), total, {"conv": state}


@pytest.fixture(scope="module")
def traced():
    module, batch = Packed(), Dim("batch")
    indices = torch.tensor([[0, 5], [0, 0]], dtype=torch.int32)
    model = trace(
        module,
        (torch.arange(5), indices[0], indices[1, :1], {"conv": torch.zeros(1, 3, 512)}),
        input_names=["ids", "offsets", "slots", "past.0.conv"],
        output_names=["logits", "total", "present.0.conv"],
        dynamic_shapes=({0: "tokens"}, {0: batch + 1}, {0: batch}, {"conv": {0: "pool"}}),
    )
    return module, model.graph


def test_our_ops_are_bare_nodes_with_typed_outputs(traced):
    ours = [node for node in traced[1] if node.domain == "ai.ssmrt"]
    assert [(node.op_type, len(node.outputs)) for node in ours] == [
        ("RMSNorm", 2),
        ("CausalConv1d", 2),
        ("RMSNorm", 1),
    ]
    assert ours[1].inputs[2] is None
    assert ours[1].attributes.get_string("activation") == "silu"
    assert all(value.dtype and value.shape for node in ours for value in node.outputs)


def test_sizes_carry_the_users_names_even_from_an_example_of_one(traced):
    ends = {v.name: list(map(str, v.shape)) for v in (*traced[1].inputs, *traced[1].outputs)}
    assert ends == {
        "ids": ["tokens"],
        "offsets": ["batch + 1"],
        "slots": ["batch"],
        "past.0.conv": ["pool", "3", "512"],
        "logits": ["tokens", "600"],
        "total": ["tokens", "512"],
        "present.0.conv": ["pool", "3", "512"],
    }


def test_a_tied_weight_is_stored_once_and_neither_copied_nor_transposed(traced):
    module, graph = traced
    (weight,) = (v.const_value for v in graph.initializers.values() if v.const_value.size > 10**5)
    assert weight.dtype.name == "BFLOAT16"
    assert np.shares_memory(weight.numpy(), module.head.weight.data.view(torch.int16).numpy())
    assert graph.outputs[0].producer().attributes.get_int("transB") == 1


def test_arithmetic_on_small_parameters_is_folded_and_no_path_is_kept(traced):
    assert "Exp" not in {node.op_type for node in traced[1]}
    assert not any(node.metadata_props for node in traced[1])
