import pytest

from tests.chromium import chromium, serving_example
from tests.examples.visitor import Site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    with serving_example(root) as url, chromium(webgpu=True) as browser:
        site = Site(root, url, browser)
        yield site
    assert not site.faults
    assert all(asked.startswith(url) for asked in site.urls)
