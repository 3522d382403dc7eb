import numpy as np
import pytest

from tests.server.harness import serving
from tests.server.toy_models import GRAPHS, with_chat_template, write_graph, write_scripted


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    """Paths by name."""
    folder = tmp_path_factory.mktemp("toys")
    graphs = {name: write_graph(name, folder) for name in GRAPHS}
    return {"scripted": write_scripted(folder / "scripted"), **graphs}


@pytest.fixture(scope="session")
def toy_server(toys):
    with serving(toys) as client:
        yield client


@pytest.fixture(scope="session")
def trained(exported, tmp_path_factory):
    return with_chat_template(exported("mamba2"), tmp_path_factory.mktemp("chat") / "mamba2")


@pytest.fixture(scope="session")
def trained_server(trained):
    with serving({"mamba2": trained}) as client:
        yield client


@pytest.fixture(scope="session")
def upstream(checkpoint):
    """What mamba_ssm computed from the trained checkpoint."""
    with np.load(checkpoint("mamba2") / "expected.npz") as arrays:
        return {name: array[0] for name, array in arrays.items() if array.ndim}
