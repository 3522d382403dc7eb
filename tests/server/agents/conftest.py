import pytest

from tests.server.agents.scene import serving_puppet


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serving_puppet(tmp_path_factory.mktemp("agent")) as client:
        yield client
