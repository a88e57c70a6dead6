"""Builds input files for the parsers, and reads back their units."""

import csv
import io
import zipfile
from email.message import EmailMessage
from typing import NamedTuple

import docx
import openpyxl
import pptx
from samples import build_noise_image, encode_image

from sightrank import MultimodalInput, read_file
from sightrank.text.normalization import normalize_text, unwrap_paragraphs

IMAGE_BYTES = encode_image(build_noise_image(0, (300, 200)))
LEDGER = [["Name", "Debit", "Credit"], ["Acme", "500", ""], ["Acme", "", "500"], ["", "7", "8"]]
LEDGER_LINES = ["Name | Debit | Credit", "Acme | 500 |", "Acme | | 500", "| 7 | 8"]
# Total spans two columns, and Acme spans two rows.
MERGED_TABLE = [["Name", "Debit", "Credit"], ["Acme", "1", "2"], ["", "3", "4"], ["Total", "", "6"]]
MERGED_LINES = ["Name | Debit | Credit", "Acme | 1 | 2", "| 3 | 4", "Total | | 6"]
BLANK_SLIDE_LAYOUT = 6


class UnitSummary(NamedTuple):
    text: str | None  # with collapsed whitespace; None for an image
    location: dict


def read_units(path, notes=None):
    """Return a summary of each unit of the file. Warnings are appended to `notes`."""
    units = []
    for candidate in read_file(path, [] if notes is None else notes):
        text = None
        if isinstance(candidate.content, MultimodalInput) or candidate.content.text:
            text = " ".join(candidate.content.text.split())
        location = {key: value for key, value in candidate.metadata.items() if key != "file" and value is not None}
        units.append(UnitSummary(text, location))
    return units


def join_texts(units):
    return "\n".join(unit.text for unit in units if unit.text)


def find_text_location(units, word):
    """Return the location of the only unit that contains `word`."""
    (location,) = [unit.location for unit in units if unit.text and word in unit.text]
    return location


def find_image_location(units):
    """Return the location of the only image."""
    (location,) = [unit.location for unit in units if unit.text is None]
    return location


def read_passages(path):
    return [candidate.content.text for candidate in read_file(path, [])]


def read_paragraphs(path):
    """Return the file's paragraphs as a model receives them."""
    paragraphs = []
    for passage in read_passages(path):
        paragraphs += unwrap_paragraphs(normalize_text(passage)).split("\n\n")
    return paragraphs


def split_cells(line):
    return [cell.strip() for cell in line.split("|")]


def build_zip(contents_by_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents_by_name.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_message(subject, attachments):
    """Return an email with a plain body, an HTML alternative, and the attachments' bytes under their names."""
    message = EmailMessage()
    message["Subject"] = subject
    message.set_content("plain alternative")
    message.add_alternative("<p>Grüße from the <i>caterer</i></p>", "html", charset="iso-8859-1")
    for name, data in attachments.items():
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return message


def format_html_table(rows):
    html = "<table>"
    for row in rows:
        html += "<tr>" + "".join(f"<td>{cell}</td>" for cell in row)
    return html + "</table>"


def fill_table(table, rows):
    """Fill a python-docx or python-pptx table."""
    for row_index, row in enumerate(rows):
        for column, text in enumerate(row):
            table.cell(row_index, column).text = text
    if rows is MERGED_TABLE:
        table.cell(1, 0).merge(table.cell(2, 0))
        table.cell(3, 0).merge(table.cell(3, 1))


def write_table(path, rows):
    """Write `rows` in the format that the suffix of `path` names."""
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    elif path.suffix == ".html":
        path.write_text(format_html_table(rows))
    elif path.suffix == ".eml":
        message = EmailMessage()
        message.set_content(format_html_table(rows), "html")
        path.write_bytes(message.as_bytes())
    elif path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append([cell or None for cell in row])
        if rows is MERGED_TABLE:
            workbook.active.merge_cells("A2:A3")
            workbook.active.merge_cells("A4:B4")
        workbook.save(path)
    elif path.suffix == ".docx":
        document = docx.Document()
        fill_table(document.add_table(len(rows), len(rows[0])), rows)
        document.save(path)
    else:
        presentation = pptx.Presentation()
        slide = presentation.slides.add_slide(presentation.slide_layouts[BLANK_SLIDE_LAYOUT])
        shape = slide.shapes.add_table(len(rows), len(rows[0]), 0, 0, 6 * 10**6, 3 * 10**6)
        fill_table(shape.table, rows)
        presentation.save(path)
    return path
