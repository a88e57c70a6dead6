"""A list of strings that are file names is a mistake; prose that ends in a file name is text."""

from pathlib import Path

import pytest

from sightrank import InputError
from sightrank.documents.inputs import wrap_candidates


@pytest.mark.parametrize(
    "text",
    [
        "Formular unter https://example.org/antrag.pdf",
        "请在此下载https://example.org/apply.pdf",
        "Forms: www.example.org/apply.pdf",
        "Output written to /tmp/chart.png",
        r"Gespeichert unter C:\Scans\a.jpg",
        "The totals are in report.pdf",
        "See figure.png",
        "Please fill in the attached form.pdf",
        "Export it as .pdf",
        "Thanks for waiting. Here comes invoice.pdf",
        "word " * 30 + "a.pdf",
    ],
    ids=lambda text: text[:20],
)
def test_prose_ending_in_file_name_is_text(text):
    assert [candidate.content for candidate in wrap_candidates([text])] == [text]


@pytest.mark.parametrize(
    "name",
    [
        "My Report.PDF",
        "Minutes of the board meeting in March 2026.pdf",
        "Screenshot 2026-01-05 at 10.15.00.png",
        "Dr. Smith, letter to bank (1).pdf",
        "What is new in Python.pdf",
        "Attention is all you need.pdf",
        "old scans/tax return 2025.pdf",
        str(Path.home() / "My Documents" / "a.jpg"),
        r"C:\My Documents\dog at beach.jpg",
        "https://example.org/a.png",
        "s3://bucket/My Report.pdf",
    ],
)
def test_file_name_with_spaces_is_rejected(name):
    with pytest.raises(InputError, match="look like file names"):
        wrap_candidates([name])
