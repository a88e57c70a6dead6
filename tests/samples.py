"""Builds the images, PDFs and datasets that tests use as input."""

import io
import json

import numpy as np
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

LETTER_PAGE_SIZE = (612, 792)  # in points


def build_noise_image(seed, size=(96, 64)):
    """Build an image of 4 by 4 blocks in random colors."""
    block_colors = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(block_colors).resize(size, Image.Resampling.NEAREST)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def write_pdf(path, texts, size=LETTER_PAGE_SIZE, **options):
    """Write a PDF with a page for each of `texts`. `options` go to reportlab's `Canvas`."""
    _, page_height = size
    canvas = Canvas(str(path), pagesize=size, **options)
    for text in texts:
        canvas.setFont("Helvetica", 20)
        for line_index, line in enumerate(text.split("\n")):
            canvas.drawString(50, page_height - 80 - 30 * line_index, line)
        canvas.showPage()
    canvas.save()
    return path


def build_page_text(topic):
    """Build a text about `topic` that is long enough for a page's text layer to be trusted without rendering."""
    return f"All about the {topic}\n" + "these lines only fill up the rest of this page\n" * 3


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_dataset(directory, query_count=12):
    """Write a dataset in which each query's keyword occurs in one document, which the first stage ranks fourth."""
    keywords = []
    for prefix in ("kal", "mor", "tev", "zub"):
        keywords += [f"{prefix}{infix}ium" for infix in ("an", "ol", "ep", "ur")]

    documents = []
    queries = []
    qrels_lines = []
    run_lines = []
    for index in range(query_count):
        documents.append({"id": f"d{index}", "text": f"facts on {keywords[index]}"})
        queries.append({"id": f"q{index}", "text": keywords[index]})
        qrels_lines.append(f"q{index} 0 d{index} 1\n")
        for rank, offset in enumerate([1, 2, 3, 0, 4, 5], start=1):
            run_lines.append(f"q{index} Q0 d{(index + offset) % query_count} {rank} {10 - rank} bm25\n")

    directory.mkdir(parents=True)
    write_jsonl(directory / "corpus.jsonl", documents)
    write_jsonl(directory / "queries.jsonl", queries)
    (directory / "qrels.txt").write_text("".join(qrels_lines))
    (directory / "first_stage.run").write_text("".join(run_lines))
    return directory


def write_raw_pdf(path, content, resources="", objects=(), page_entries="", catalog_entries=""):
    """Write a one-page PDF from raw PDF syntax.

    Args:
        path: The output file.
        content: The page's content stream. The font /F is Helvetica.
        resources: Additional entries of the page's resource dictionary.
        objects: Additional objects, numbered from 5. A stream is a pair of dictionary entries and data.
        page_entries: Additional entries of the page dictionary.
        catalog_entries: Additional entries of the catalog dictionary.
    """
    font = "/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog_entries} >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R /Resources << {font} {resources} >> "
        f"{page_entries} >>",
        ("", content),
        *objects,
    ]

    pdf_text = "%PDF-1.7\n"
    xref_entries = ["0000000000 65535 f \n"]
    for object_number, body in enumerate(bodies, start=1):
        if isinstance(body, tuple):
            entries, stream = body
            body = f"<< {entries} /Length {len(stream)} >>\nstream\n{stream}\nendstream"
        xref_entries.append(f"{len(pdf_text):010} 00000 n \n")
        pdf_text += f"{object_number} 0 obj\n{body}\nendobj\n"

    xref_offset = len(pdf_text)
    pdf_text += f"xref\n0 {len(xref_entries)}\n{''.join(xref_entries)}"
    pdf_text += f"trailer\n<< /Size {len(xref_entries)} /Root 1 0 R >>\nstartxref\n{xref_offset}\n%%EOF\n"
    path.write_bytes(pdf_text.encode("latin-1"))
    return path


def write_nested_forms_pdf(path, nesting_depth=9):
    """Write a PDF in which each form XObject draws the next ten times, so kilobytes expand to a billion shapes."""
    form_entries = "/Subtype /Form /BBox [0 0 612 792]"
    forms = []
    for level in range(nesting_depth):
        next_object_number = level + 6
        forms.append((f"{form_entries} /Resources << /XObject << /X {next_object_number} 0 R >> >>", "/X Do " * 10))
    forms.append((form_entries, "0 0 9 9 re f"))
    return write_raw_pdf(path, "/X Do", "/XObject << /X 5 0 R >>", forms)


def write_slow_rendering_pdf(path):
    """Write a PDF whose text layer is quick to read, but whose rendering fills the page 200,000 times."""
    text_operators = "BT /F 9 Tf 9 700 Td (" + "a volcano and some more words " * 5 + ") Tj ET "
    fill_operators = "0 0 m 612 9 l 600 792 l 9 780 l f "
    return write_raw_pdf(path, text_operators + fill_operators * 200_000)


# Images and texts of different sizes.
MIXED_CANDIDATES = [
    build_noise_image(0),
    "a short text",
    build_noise_image(1, (130, 130)),
    "another, rather longer text " * 9,
    build_noise_image(2),
]
