import pytest
from disks import write_museum_files


@pytest.fixture
def documents_directory(tmp_path):
    return write_museum_files(tmp_path / "docs")
