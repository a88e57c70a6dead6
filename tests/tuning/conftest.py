import pytest
from random_adapters import write_random_adapter


@pytest.fixture(scope="session")
def adapter_directory(tiny_model_directory, tmp_path_factory):
    """An adapter for photos and text, with random weights."""
    directory = tmp_path_factory.mktemp("adapter")
    write_random_adapter(tiny_model_directory, directory)
    return directory
