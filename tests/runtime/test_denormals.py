import subprocess
import sys

from ssmrt.runtime import Generator
from ssmrt.runtime.native import library
from ssmrt.runtime.ort import denormals

SMALLEST = 5e-324


def test_denormals_are_zero_inside_and_only_there():
    with denormals.flushed(True):
        inside = SMALLEST * 2
    assert (inside, SMALLEST * 2) == (0, 1e-323)


def test_the_first_session_of_a_process_leaves_the_callers_arithmetic_alone(exported):
    program = (
        "import sys; from ssmrt.runtime import Generator; tiny = float(sys.argv[2]);"
        "Generator(sys.argv[1], 'cpu').logits([1]); print(tiny * 2)"
    )
    command = [sys.executable, "-c", program, exported("mamba2"), str(SMALLEST)]
    assert subprocess.check_output(command, text=True).strip() == "1e-323"


def test_a_step_does_not_look_for_the_library_again(exported, monkeypatch):
    with Generator(exported("mamba2"), "cpu") as generator:
        expected = generator.logits([1, 2])
        monkeypatch.setattr(library, "library_path", None)
        assert (generator.logits([1, 2]) == expected).all()
