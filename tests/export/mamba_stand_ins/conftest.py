import pytest
import torch

from ssmrt.export.mamba_stand_ins import stand_ins


@pytest.fixture
def upstream():
    """Upstream's packages can be imported, and random draws are seeded."""
    torch.manual_seed(0)
    with stand_ins():
        yield
