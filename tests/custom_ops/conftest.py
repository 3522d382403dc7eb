import os

import pytest
import torch

from tests.custom_ops.batches import made


@pytest.fixture
def call(request):
    return made(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def torch_device(request):
    return request.param


def pytest_runtest_logfinish():
    """A fault on the GPU breaks the process for good: let xdist start another for the rest."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
