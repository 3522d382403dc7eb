import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.profiler import profile

from ssmrt.export import export
from ssmrt.export.tracing.patches import substituted
from tests.export.agreement import BATCH_AND_LENGTH, Lambda, assert_agrees, op_counts


def assert_substituted(module, *args, calls=1, **kwargs):
    with torch.no_grad():
        expected = module(*args, **kwargs)
        with substituted(module), profile() as seen:
            actual = module(*args, **kwargs)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert [event.name for event in seen.events()].count("ssmrt::attention") == calls


def visible(*shape):
    return (torch.rand(shape) < 0.7).index_fill(-1, torch.tensor(0), True)


@pytest.mark.parametrize(
    ("q", "kv", "mask", "options"),
    [
        ((2, 4), (2, 4), None, {"is_causal": True, "scale": 0.3}),
        ((2, 4), (2, 2), (5, 7), {"enable_gqa": True}),
        ((2, 4), (1, 1), (2, 1, 1, 7), {}),
        ((1, 4), (3, 4), (4, 5, 7), {}),
        ((3,), (3,), (3, 5, 7), {}),
        ((4,), (2,), None, {"enable_gqa": True}),
        ((), (), (5, 7), {}),
        ((2, 3, 4), (2, 3, 4), (3, 1, 5, 7), {}),
    ],
)
@pytest.mark.parametrize("make_mask", [visible, torch.randn])
def test_every_form_of_the_function_is_our_op(q, kv, mask, options, make_mask):
    module = Lambda(lambda _, *tensors: sdpa(*tensors, **options))
    tensors = torch.randn(*q, 5, 8), torch.randn(*kv, 7, 8), torch.randn(*kv, 7, 6)
    assert_substituted(module, *tensors, mask and make_mask(*mask))


def test_keys_and_values_with_different_heads_stay_with_pytorch():
    module = Lambda(lambda _, *tensors: sdpa(*tensors, enable_gqa=True))
    assert_substituted(module, *(torch.randn(1, heads, 5, 8) for heads in (4, 2, 4)), calls=0)


def test_float64_stays_with_pytorch():
    x = torch.randn(1, 2, 5, 8, dtype=torch.float64)
    assert_substituted(Lambda(lambda _, x: sdpa(x, x, x)), x, calls=0)


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "bias": False}, {"kdim": 6, "vdim": 6}]
)
@pytest.mark.parametrize("batch", [(3,), ()])
def test_multihead_attention_with_each_kind_of_mask(options, batch):
    layer = nn.MultiheadAttention(8, 2, **options).eval()
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.3)
    q, k = torch.randn(*batch, 5, 8), torch.randn(*batch, 5, layer.kdim)
    if batch and not layer.batch_first:
        q, k = q.transpose(0, 1), k.transpose(0, 1)
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    for masks in (
        {"key_padding_mask": ~visible(*batch, 5), "attn_mask": future},
        {"attn_mask": torch.randn(6 if batch else 2, 5, 5), "average_attn_weights": False},
        {"attn_mask": future, "is_causal": True, "need_weights": False},
        {"attn_mask": future.T, "is_causal": True},  # PyTorch ignores the hint here
    ):
        assert_substituted(layer, q, k, k, **masks)
    assert "forward" not in vars(layer)


def test_an_exported_layer_is_one_node_with_no_transposes_or_unused_weights(path):
    def forward(self, x, padding):
        return self.attention(x, x, x, key_padding_mask=padding)[0]

    module = Lambda(forward, attention=nn.MultiheadAttention(16, 2, batch_first=True)).eval()
    example = torch.randn(2, 8, 16), ~visible(2, 8)
    report = export(module, example, path, dynamic_shapes=[BATCH_AND_LENGTH] * 2)
    assert report.ops == {"Attention": 1}
    assert not {"Transpose", "Softmax"} & op_counts(path).keys()
    assert_agrees(path, module, (torch.randn(3, 70, 16), ~visible(3, 70)))


def test_an_encoder_with_a_causal_mask_and_a_number_among_its_results(path):
    def forward(self, x):
        return self.encoder(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1])), 0

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = Lambda(forward, encoder=nn.TransformerEncoder(layer, 1)).eval()
    report = export(module, torch.randn(2, 6, 8), path, dynamic_shapes=[BATCH_AND_LENGTH])
    assert report.ops == {"Attention": 1}
    assert_agrees(path, module, torch.randn(3, 20, 8))


def test_bert_keeps_its_batch_and_length_free(path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 64}
    config = transformers.BertConfig(
        vocab_size=50, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    bert = transformers.BertModel(config).eval()

    def tokens(batch, length):
        return torch.randint(50, (batch, length)), visible(batch, length).long()

    report = export(bert, tokens(2, 7), path, dynamic_shapes=[BATCH_AND_LENGTH] * 2)
    assert report.ops == {"Attention": 1}
    assert_agrees(path, bert, tokens(3, 23), tokens(1, 64), tokens(1, 1))
