"""Maps file name suffixes to file formats and their parsers."""

import os
from typing import NamedTuple

from sightrank._util.disk import StrPath


class Format(NamedTuple):
    """A file format.

    Attributes:
        name: Its name in error messages.
        parser: The "module.function" in `parsers` that yields its parts. Images and a PDF's pages need no parser.
        parser_id: A value that is hashed into the index's document keys, so it must not change when `parser` does.
        suffixes: Its file name suffixes, separated by spaces.
    """

    name: str
    parser: str
    parser_id: str
    suffixes: str


PDF = Format("PDF", "pdf.parse_embedded_content", "pdf.extras", ".pdf")
IMAGE = Format("image", "", "", ".jpg .jpeg .jfif .png .webp .tif .tiff .gif .bmp .heic .heif .avif .jp2")
TEXT = Format("text file", "encoding.parse_text", "encoding.whole", ".txt .md .rst")
# Parsed only inside another file: archives in a directory are mostly backups, which would duplicate every hit.
ARCHIVE = Format("ZIP archive", "package.parse_archive", "package.members", ".zip")
_FORMATS = (
    PDF,
    IMAGE,
    TEXT,
    ARCHIVE,
    Format("Word document", "rich_text.parse_document", "prose.parts", ".docx .docm .dotx .doc .rtf"),
    Format("EPUB", "rich_text.parse_document", "prose.parts", ".epub"),
    Format("presentation", "ooxml.parse_presentation", "ooxml.slides", ".pptx .pptm .ppsx .potx"),
    Format("presentation", "rich_text.parse_document", "prose.parts", ".ppt .pps"),
    Format("presentation", "opendocument.parse_presentation", "opendocument.slides", ".odp .odg"),
    Format("OpenDocument text", "opendocument.parse_text_document", "opendocument.text", ".odt"),
    Format("spreadsheet", "tables.parse_workbook", "tables.workbook", ".xlsx .xlsm .xlsb .xls .ods"),
    Format("CSV file", "tables.parse_csv", "tables.separated", ".csv .tsv"),
    Format("web page", "markup.parse_web_page", "markup.page", ".html .htm .xhtml"),
    Format("mail", "mail.parse_message", "mail.message", ".eml .mht .mhtml"),
)
_FORMATS_BY_SUFFIX = {suffix: file_format for file_format in _FORMATS for suffix in file_format.suffixes.split()}


def get_suffix(path: StrPath) -> str:
    """Return the suffix of `path` in lowercase, including its dot."""
    return os.path.splitext(path)[1].lower()


def find_format(path: StrPath, *, is_nested: bool = False) -> Format | None:
    """Return the format for the suffix of `path`, or None if it is unsupported. Archives need `is_nested`."""
    file_format = _FORMATS_BY_SUFFIX.get(get_suffix(path))
    if file_format is ARCHIVE and not is_nested:
        return None
    return file_format


def get_format_or_text(path: StrPath) -> Format:
    """Return the format of a file that the user names explicitly. An unsupported suffix means `TEXT`."""
    return find_format(path) or TEXT


def is_visual(path: StrPath) -> bool:
    """Return whether `path` has the suffix of a PDF or an image."""
    return find_format(path) in (PDF, IMAGE)
