import torch

from ssmrt import custom_ops as ops
from ssmrt.custom_ops.core.quant_layout import pack, unpack
from tests.custom_ops.backends import on_each_implementation, on_every_backend
from tests.custom_ops.batches import cases
from tests.custom_ops.calls import Call
from tests.custom_ops.problems import quantized_embedding


@on_every_backend
@cases(
    odd_sizes=lambda: quantized_embedding((2, 19)),
    odd_sizes_int4=lambda: quantized_embedding((90,), bits=4),
    ones=lambda: quantized_embedding((), 1, 1),
    no_tokens=lambda: quantized_embedding((0,)),
    wide=lambda: quantized_embedding((300,), 1000, 768),
    wide_int4=lambda: quantized_embedding((1,), 1000, 768, 4),
)
def test_matches_the_reference_exactly(backend, call):
    assert torch.equal(backend.run(call)["y"], call.expected["y"])


@on_each_implementation
def test_every_finite_scale_is_decoded(backend):
    scales = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    scales = scales[scales.isfinite()].view(-1, 8)
    rows, width = len(scales), 8 * 32
    weight = pack(torch.full((rows, width), -3), scales, 4)
    arguments = {"weight": weight, "ids": torch.arange(rows).int(), "rows": rows, "width": width}
    y = backend.run(Call(ops.quantized_embedding, arguments))["y"]
    assert torch.equal(y, -3 * scales.float().repeat_interleave(32, 1))


def test_the_reference_picks_rows_of_the_matrix():
    call = quantized_embedding((2, 19))
    matrix = unpack(call.inputs["weight"])
    assert torch.equal(call.expected["y"], matrix[call.inputs["ids"], :70])
