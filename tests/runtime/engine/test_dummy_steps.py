from hypothesis import given
from hypothesis import strategies as st

from ssmrt.runtime import Generator
from ssmrt.runtime.tools.dummy_steps import StepShape, all_steps, run_dummy_steps


def bucket(sequences, length):
    return tuple((size - 1).bit_length() for size in (sequences, length, sequences - 1 + length))


STEPS = all_steps(64, 256, None)


@given(sequences=st.integers(1, 64), length=st.integers(1, 256))
def test_there_is_a_step_in_the_bucket_of_any_prompt_beside_any_replies(sequences, length):
    assert bucket(sequences, length) in {bucket(step.sequences, step.length) for step in STEPS}


def test_a_model_with_pages_takes_dummy_steps_unless_its_state_would_not_fit(exported):
    steps = all_steps(2, 8, 100)
    with Generator(exported("hybrid"), "cpu", 1) as generator:
        done = list(run_dummy_steps(generator._backend.model, [*steps, StepShape(10**6, 10**6, 1)]))
    assert done == steps
    assert {step.context for step in steps} == {64, 100}
