import numpy as np
import pytest

from ssmrt.runtime import InputError, Session


@pytest.fixture(
    scope="module", params=["cpu", "portable", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def session(exported, request):
    return Session(exported("hybrid"), request.param, 1)


def step(session, **changes):
    """Two sequences, of 2 and 3 tokens, in pools of 4 rows."""
    pools = {state.past: np.zeros((4, *state.shape), state.dtype) for state in session.states}
    indices = {
        "input_ids": [100, 101, 100, 101, 102],
        "offsets": [0, 2, 5],
        "slots": [3, 1],
        "past_lengths": [0, 0],
        "logit_rows": [1, 3],
        "block_table": [[2], [0]],
    }
    return session.run(pools | indices | changes)


def test_a_step_writes_only_the_rows_of_its_sequences(session):
    outputs = step(session)
    np.testing.assert_allclose(*outputs["logits"], atol=1e-4)
    for state in session.states:
        touched = np.flatnonzero(outputs[state.present].reshape(4, -1).any(1)).tolist()
        assert touched == ([0, 2] if state.name.endswith((".key", ".value")) else [1, 3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": [1, 2, 3, 4, 256]}, "input_ids holds 256"),
        ({"input_ids": [1, 2, 3, 4, -1]}, "input_ids holds -1"),
        ({"offsets": [0, 2, 4]}, "offsets must rise"),
        ({"offsets": [0, 6, 5]}, "offsets must rise"),
        ({"offsets": [0, 5]}, "slots has 2 rows for 1 sequence"),
        ({"slots": [-1, 0]}, "slots holds -1"),
        ({"slots": [0, 4]}, "slots holds 4"),
        ({"slots": [1, 1]}, "a slot twice"),
        ({"past_lengths": [0, -1]}, "cannot be negative"),
        ({"past_lengths": [0, 2**31 - 1]}, "block_table has 1 column"),
        ({"logit_rows": [5]}, "logit_rows holds 5"),
        ({"block_table": [[0], [4]]}, "block_table holds 4"),
        ({"block_table": [[1], [1]]}, "lists twice a page"),
    ],
)
def test_a_bad_index_is_refused_on_every_device(session, changes, message):
    with pytest.raises(InputError, match=message):
        step(session, **changes)
