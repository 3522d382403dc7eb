import shutil

import numpy as np
import pytest


@pytest.fixture(scope="module")
def upstream(checkpoint):
    """A prompt, and mamba_ssm's greedy reply."""
    expected = np.load(checkpoint("mamba2") / "expected.npz")
    return expected["prompt_ids"][0].tolist(), expected["greedy_ids"][0].tolist()


@pytest.fixture
def main_job(checkpoint, upstream, tmp_path):
    def export_and_serve(environment, **variables):
        source = shutil.copytree(checkpoint("mamba2"), tmp_path / "checkpoint")
        environment.run("ssmrt", "export", source, "-o", tmp_path / "out", **variables)
        prompt, reply = upstream
        assert environment.complete(tmp_path / "out", prompt, len(reply), **variables) == reply

    return export_and_serve
