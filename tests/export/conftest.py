import pytest
import torch

from ssmrt.export import stand_ins


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


@pytest.fixture
def mamba_ssm():
    """The stand-in package, which stays importable during the test."""
    with stand_ins():
        import mamba_ssm

        yield mamba_ssm
