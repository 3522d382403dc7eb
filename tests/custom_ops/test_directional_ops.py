import pytest
import torch

from ssmrt import custom_ops as ops
from tests.custom_ops.backends import check, on_each_host, on_every_backend
from tests.custom_ops.batches import cases
from tests.custom_ops.calls import assert_close
from tests.custom_ops.problems import directional_conv1d, directional_scan

EVERY_ORDER = tuple(range(8))


@on_every_backend
@cases(
    every_order=lambda: directional_scan((2, 3, 5), 5, 3, 3, EVERY_ORDER),
    ones=lambda: directional_scan((1, 1, 1), 1, 1, 1, (3,)),
    one_column=lambda: directional_scan((1, 9, 1), 8, 4, 2, (1, 2, 4)),
    sequence=lambda: directional_scan((2, 11), 8, 1, 2, (1, 3, 4, 6)),
    not_projected=lambda: directional_scan((2, 5, 4), 22, 8, 0, shared=False, dt_softplus=False),
    vim=lambda: directional_scan((2, 67), 40, 16, 12, (0, 2), shared=False),
    vmamba=lambda: directional_scan((1, 18, 17), 40, 1, 6, without=("z",)),
    vmamba_last_stage=lambda: directional_scan((3, 7, 6), 32, 1, 48, (4, 5, 6, 7)),
    state_of_16=lambda: directional_scan((1, 9, 15), 24, 16, 24, without=("D", "z", "dt_bias")),
    large_state=lambda: directional_scan((1, 4, 5), 35, 37, 70, (1, 2)),
)
def test_the_scan_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
@cases(
    every_order=lambda: directional_conv1d((2, 3, 5), 12, 4, EVERY_ORDER),
    one_tap=lambda: directional_conv1d((1, 1), 1, 1, (2,), without=("bias",)),
    wider_than_the_sequence=lambda: directional_conv1d((2, 3), 5, 7, activation="none"),
    three_taps=lambda: directional_conv1d((1, 13, 11), 8, 3, (1, 3)),
    vim=lambda: directional_conv1d((2, 197), 136),
)
def test_the_convolution_matches_the_reference(backend, call):
    check(backend, call)


def test_the_reference_is_vmambas_cross_scan_and_merge():
    call = directional_scan((2, 3, 5), 4, 2, 0, without=("z",))
    x, dt, A, B, C, D, dt_bias = (u.double() for u in call.inputs.values())

    def crossed(*parts):
        rows, columns, rows_back, columns_back = parts
        columns, columns_back = columns.transpose(1, 2), columns_back.transpose(1, 2)
        orders = rows, columns, rows_back.flip(1, 2), columns_back.flip(1, 2)
        return torch.stack([u.flatten(1, 2) for u in orders], 2)

    dt, B, C = (crossed(*u.chunk(4, -1)) for u in (dt, B, C))
    y, _ = ops.selective_scan(
        crossed(x, x, x, x).flatten(2), dt.flatten(2), A, B, C, D, None, dt_bias
    )
    y = y[..., :8] + y[..., 8:].flip(1)
    merged = y[..., :4].unflatten(1, (3, 5)) + y[..., 4:].unflatten(1, (5, 3)).transpose(1, 2)
    assert_close(call.expected["y"], merged, 1e-12)


@pytest.mark.parametrize(
    ("order", "way"),
    [(0, "abcdef"), (1, "adbecf"), (2, "fedcba"), (3, "fcebda"), (4, "cbafed"), (5, "cfbead")],
)
def test_each_token_follows_the_one_before_it_in_its_order(order, way):
    grid = torch.tensor([float(ord(letter)) for letter in "abcdef"]).view(1, 2, 3, 1)
    before = ops.directional_conv1d(grid, torch.tensor([[1.0, 0.0]]), orders=[order]).flatten()
    assert [chr(int(before["abcdef".index(letter)])) for letter in way] == ["\0", *way[:-1]]


@on_each_host
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"orders": (0, 8)}, "orders must be from 0 to 7, but holds 8"),
        ({"orders": (0,) * 10}, "orders must have from 1 to 8 entries"),
        ({"orders": (0, 1, 2)}, "3 directions do not divide the 40 rows of A"),
        ({"dt_weight": None}, r"dt must have shape \(2, 3, 4, 40\)"),
    ],
)
def test_a_bad_scan_is_refused(backend, changes, message):
    with pytest.raises(Exception, match=message):
        backend.run(directional_scan((2, 3, 4)).replace(**changes))
