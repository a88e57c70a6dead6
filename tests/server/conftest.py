import pytest
from serving import run_server


@pytest.fixture(scope="module")
def client(reranker):
    """A client of a server with the tiny model, no API key and no directory."""
    with run_server(reranker) as client:
        yield client
