"""Email bodies and attachments."""

import pytest
from parser_samples import build_message, build_zip, find_text_location, read_units
from samples import write_pdf

from sightrank import read_file


@pytest.fixture(scope="module")
def message_path(office_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mail")
    archive_members = {
        "in/deck.pptx": (office_directory / "deck.pptx").read_bytes(),
        "__MACOSX/in/._deck.pptx": b"junk",
    }
    attachments = {
        "a.pdf": write_pdf(directory / "a.pdf", ["one", "orchard"]).read_bytes(),
        "b.zip": build_zip(archive_members),
        "c.exe": b"MZ",
        "d.docx": b"junk",
    }
    message = build_message("Fête", attachments)
    message.add_attachment(build_message("Earlier", {}))

    path = directory / "a.eml"
    path.write_bytes(message.as_bytes().replace(b"\n", b"\r\n"))
    return path


@pytest.fixture(scope="module")
def units(message_path):
    return read_units(message_path)


def test_first_unit_joins_headers_with_html_body(units):
    assert units[0] == ("Subject: Fête Grüße from the caterer", {})


@pytest.mark.parametrize(
    ("word", "expected_location"),
    [
        ("orchard", {"attachment": "a.pdf", "page": 2}),
        ("heron", {"attachment": "b.zip/in/deck.pptx", "page": 3}),
        ("Earlier", {"attachment": "Earlier.eml"}),
    ],
    ids=["pdf", "archive-member", "attached-message"],
)
def test_attachment_location_has_its_path(units, word, expected_location):
    assert find_text_location(units, word) == expected_location


def test_unreadable_attachments_share_one_note(message_path):
    notes = []

    read_file(message_path, notes)

    assert len(notes) == 1
    assert "c.exe is of another type" in notes[0]
    assert "d.docx is not a readable" in notes[0]


def test_partial_read_warns_without_notes_list(message_path):
    with pytest.warns(UserWarning, match="Read in part"):
        read_file(message_path)


def test_units_have_distinct_identifiers(message_path, units):
    identifiers = {candidate.identifier for candidate in read_file(message_path, [])}

    assert len(identifiers) == len(units)
