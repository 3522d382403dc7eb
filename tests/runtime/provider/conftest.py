import pytest


@pytest.fixture(
    params=["ssmrt:host", "ssmrt:mock", pytest.param("ssmrt:cuda", marks=pytest.mark.cuda)]
)
def device(request):
    """Every test of the provider runs on each of its devices."""
    return request.param
