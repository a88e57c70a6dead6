"""Directory scans that meet unsupported file types and system files."""

import pytest

from sightrank.documents.scanning import scan_dataset

UNSUPPORTED_FILES = ["b.CR2", "c.cr2", "d.zip"]
SYSTEM_FILES = ["Thumbs.db", "~$a.docx", "@eaDir/a.jpg", "$RECYCLE.BIN/a.pdf", "#recycle/a.pdf"]


@pytest.fixture
def directory(tmp_path):
    for name in ["a.pdf", *UNSUPPORTED_FILES, *SYSTEM_FILES]:
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.touch()
    return tmp_path


def test_scan_lists_only_supported_files(directory):
    scan = scan_dataset(directory)

    assert [file.path for file in scan.files] == [str(directory / "a.pdf")]


def test_unsupported_file_count_excludes_system_files(directory):
    scan = scan_dataset(directory)

    messages = [diagnostic.message for diagnostic in scan.diagnostics]
    assert messages == ["Passed over 3 files of other types: 2 .cr2, 1 .zip."]
