import shutil

import pytest
import s3fs

from ckptcore.storage import retry
from tests.support.servers import Proxy, seaweed
from tests.support.tensors import require


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    weed = require(shutil.which("weed"), "needs SeaweedFS on PATH (conda-forge: seaweedfs)")
    with seaweed(tmp_path_factory.mktemp("weed"), weed) as environment:
        yield environment


@pytest.fixture(scope="session")
def fs(server):
    """The tests' own way to the S3 server."""
    endpoint = server["AWS_ENDPOINT_URL"]
    return s3fs.S3FileSystem(
        key="KEY", secret="SECRET", endpoint_url=endpoint, use_listings_cache=False
    )


@pytest.fixture
def proxy(server, monkeypatch):
    """ckptflow reaches the S3 server through this."""
    with Proxy(server["AWS_ENDPOINT_URL"]) as proxy:
        for name, value in (server | {"AWS_ENDPOINT_URL": proxy.url}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(retry, "FIRST_WAIT", 0.001)
        yield proxy
