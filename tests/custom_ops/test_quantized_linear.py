import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssmrt.custom_ops.core.quant_layout import pack
from tests.custom_ops.backends import EVERY_BACKEND, STANDARD, check, on
from tests.custom_ops.batches import cases, lengths, sizes, some_examples
from tests.custom_ops.calls import assert_close
from tests.custom_ops.problems import quantized_linear


@on(*EVERY_BACKEND, STANDARD)
@cases(
    odd_sizes=lambda: quantized_linear((2, 19)),
    odd_sizes_int4=lambda: quantized_linear((37,), bits=4),
    ones=lambda: quantized_linear((), 1, 1),
    no_tokens=lambda: quantized_linear((0,)),
    decode=lambda: quantized_linear((1,), 768, 840, without=("bias",)),
    decode_int4=lambda: quantized_linear((1,), 1536, 256, 4, without=("bias",)),
    few_tokens=lambda: quantized_linear((5,), 256, 160),
    few_tokens_int4=lambda: quantized_linear((16,), 256, 160, 4),
    prefill=lambda: quantized_linear((257,), 384, 200),
    prefill_int4=lambda: quantized_linear((130,), 384, 256, 4),
    in_parts=lambda: quantized_linear((2,), 4096, 2100, 4),
    zeros=lambda: quantized_linear((3,), x=torch.zeros(3, 70)),
)
def test_matches_the_reference_where_rounding_the_input_loses_nothing(backend, call):
    check(backend, call)


@on(*EVERY_BACKEND, STANDARD)
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape_and_input(backend, data):
    draw = data.draw
    call = quantized_linear(
        (draw(lengths),),
        inputs=draw(sizes(64, 256, most=300)),
        features=draw(sizes(32, 128, most=200)) + 32,
        bits=draw(st.sampled_from([4, 8])),
        exact=False,
    )
    rounding = 0 if backend is STANDARD else 2e-2
    check(backend, call, [draw(st.sampled_from(backend.dtypes))], at_least=rounding)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_reference_multiplies_by_the_matrix_that_was_packed(bits):
    generator = torch.Generator().manual_seed(0)
    integers = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (64, 96), generator=generator)
    scales = torch.randn(64, 3, generator=generator).half()
    call = quantized_linear((5,), 96, 50, weight=pack(integers, scales, bits), exact=False)
    matrix = integers * scales.double().repeat_interleave(32, 1)
    y = call.inputs["x"].double() @ matrix[:50].T + call.inputs["bias"]
    assert_close(call.expected["y"], y, 1e-12)
