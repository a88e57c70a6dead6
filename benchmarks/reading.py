"""Counts the PDF pages in a directory that need OCR, and times text extraction with and without it.

python benchmarks/reading.py DIRECTORY...
"""

import time
from pathlib import Path
from unittest import mock

from harness import create_parser

from sightrank import pdf_pages
from sightrank.documents import ocr
from sightrank.documents.text_extraction import extract_image_text
from sightrank.storage.store import Store


def time_pages(directory: Path) -> tuple[list[float], list[float]]:
    """Return the seconds of each page without OCR, and of each with it. A first page includes opening its PDF."""
    store = Store()
    text_layer_durations = []
    ocr_durations = []
    with mock.patch.object(ocr, "recognize_lines", wraps=ocr.recognize_lines) as ocr_spy:
        for pdf_path in sorted(directory.rglob("*.pdf")):
            start_time = time.perf_counter()
            for page in pdf_pages(pdf_path):
                extract_image_text(page.content, store.records)
                durations = ocr_durations if ocr_spy.called else text_layer_durations
                durations.append(time.perf_counter() - start_time)
                ocr_spy.reset_mock()
                start_time = time.perf_counter()
    return text_layer_durations, ocr_durations


def report_directory(directory: Path) -> None:
    text_layer_durations, ocr_durations = time_pages(directory)
    ocr_page_count = len(ocr_durations)
    page_count = len(text_layer_durations) + ocr_page_count
    print(f"{directory}: {ocr_page_count} of {page_count} pages ({ocr_page_count / page_count:.1%}) need OCR")

    for title, durations in (("without OCR", text_layer_durations), ("with OCR", ocr_durations)):
        pages_per_second = len(durations) / sum(durations) if durations else 0
        print(f"  {title}: {sum(durations):.1f} s, {pages_per_second:.2f} pages a second", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directories", type=Path, nargs="+", metavar="DIRECTORY")
    for directory in parser.parse_args().directories:
        report_directory(directory)


if __name__ == "__main__":
    main()
