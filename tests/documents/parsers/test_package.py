"""Limits on ZIP archives and on the XML in them."""

import zipfile

import pytest
from parser_samples import build_message, build_zip, join_texts, read_units

from sightrank import LimitError, read_file
from sightrank._util import limits


def test_archive_over_size_limit_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.docx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", "x")
        archive.infolist()[0].file_size = limits.MAX_FILE_BYTES + 1

    with pytest.raises(LimitError, match=r"bomb\.docx has .* bytes once unpacked"):
        read_file(tmp_path / "bomb.docx")


def test_files_beyond_nesting_limit_are_skipped(tmp_path):
    archive_data = build_zip({"deepest.txt": "treasure"})
    for level in range(limits.MAX_NESTING_DEPTH):
        archive_data = build_zip({"inner.zip": archive_data, f"{level}.txt": f"level{level}"})
    path = tmp_path / "a.eml"
    path.write_bytes(build_message("Nested", {"a.zip": archive_data}).as_bytes())
    notes = []

    text = join_texts(read_units(path, notes))

    assert "level4" in text
    assert "treasure" not in text
    assert "nest more than 5 deep" in notes[0]


def test_external_xml_entity_is_not_resolved(tmp_path):
    secret_path = tmp_path / "secret.txt"
    secret_path.write_text("classified")
    content = f'<!DOCTYPE d [<!ENTITY e SYSTEM "{secret_path.as_uri()}">]><d><body><p>open &e; end</p></body></d>'
    (tmp_path / "a.odt").write_bytes(build_zip({"content.xml": content}))

    (unit,) = read_units(tmp_path / "a.odt")

    assert "open" in unit.text
    assert "classified" not in unit.text
