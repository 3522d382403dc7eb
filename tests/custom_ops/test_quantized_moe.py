from tests.custom_ops.backends import EVERY_BACKEND, STANDARD, check, on
from tests.custom_ops.batches import cases
from tests.custom_ops.problems import quantized_moe


@on(*EVERY_BACKEND, STANDARD)
@cases(
    small=lambda: quantized_moe((2, 19)),
    small_int4=lambda: quantized_moe((9,), 32, 96, bits=4, activation="gelu"),
    no_tokens=lambda: quantized_moe((0,)),
    granite=lambda: quantized_moe((130,), 192, 64, 16, top_k=6, normalize=True),
    granite_decode=lambda: quantized_moe((1,), 512, 128, 8, 4, top_k=6, normalize=True),
    nemotron_h=lambda: quantized_moe(
        (40,), 64, 96, 12, gated=False, biased=True, groups=4, top_groups=2, scoring="sigmoid"
    ),
    crowded=lambda: quantized_moe((300,), 64, 32, 2, 4, top_k=1, scale=2.5),
)
def test_matches_the_reference(backend, call):
    check(backend, call, at_least=0 if backend is STANDARD else 3e-2)  # two rounded inputs
