"""Write the inputs of write_release.py: tiny random-weight encoders, and a document for each parser.

Stored keys hash these files, so add new files to tests/stored/inputs, and never replace one:

    python tests/stored/write_inputs.py OUTPUT_DIRECTORY
"""

import io
import json
import sys
import zipfile
from email.message import EmailMessage
from pathlib import Path

import docx
import openpyxl
import pptx
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from sightrank import pdf_pages

sys.path.insert(0, str(Path(__file__).parents[1]))

import tiny
from samples import build_noise_image, build_page_text, write_pdf

BERT_OPTIONS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 96,
    "initializer_range": 0.5,  # with the default of 0.02, all inputs have nearly the same embedding
}
OPENDOCUMENT_NAMESPACES = {"office": "office", "text": "text", "draw": "drawing", "table": "table"}


def save_bert(directory, model_class, **config_options):
    tokenizer = tiny.train_tokenizer([])
    config = transformers.BertConfig(vocab_size=len(tokenizer), **BERT_OPTIONS, **config_options)
    torch.manual_seed(0)
    model_class(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def write_encoders(directory):
    tiny.save_siglip(directory / "picture")

    save_bert(directory / "cross", transformers.BertForSequenceClassification, num_labels=1)
    settings_path = directory / "cross/tokenizer_config.json"
    settings = json.loads(settings_path.read_text())
    settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    settings_path.write_text(json.dumps(settings))

    text_directory = directory / "text"
    save_bert(text_directory, transformers.BertModel)
    modules = [Transformer(str(text_directory)), Pooling(BERT_OPTIONS["hidden_size"])]
    SentenceTransformer(modules=modules, device="cpu").save(str(text_directory), create_model_card=False)


def write_scan(path, topic):
    """Write an image of a printed page, whose text only OCR can extract."""
    pdf_path = write_pdf(path.with_suffix(".pdf"), [build_page_text(topic)], size=(612, 300))
    pdf_pages(pdf_path)[0].content.load(700).convert("L").save(path)
    pdf_path.unlink()


def write_opendocument(path, document_type, body):
    declarations = [
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for prefix, name in OPENDOCUMENT_NAMESPACES.items()
    ]
    content = (
        f"<office:document-content {' '.join(declarations)}><office:body>"
        f"<office:{document_type}>{body}</office:{document_type}>"
        "</office:body></office:document-content>"
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", f"application/vnd.oasis.opendocument.{document_type}")
        archive.writestr("content.xml", content)


def write_word_documents(directory):
    letter = docx.Document()
    letter.add_paragraph("A letter about the orchard.")
    letter.save(directory / "letter.docx")

    scan_path = directory / "embedded.png"
    write_scan(scan_path, "lighthouse")
    report = docx.Document()
    cells = report.add_table(rows=1, cols=2).rows[0].cells
    cells[0].text = "Lamp"
    cells[1].text = "Lens"
    report.add_picture(str(scan_path))
    report.save(directory / "table-and-scan.docx")
    scan_path.unlink()


def write_presentation(path):
    presentation = pptx.Presentation()
    slide = presentation.slides.add_slide(presentation.slide_layouts[0])
    slide.shapes.title.text = "A talk about the comet"
    presentation.save(path)


def write_workbook(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Item", "Price"])
    workbook.active.append(["Kettle", 30])
    workbook.save(path)


def write_email(path):
    archive_buffer = io.BytesIO()
    with zipfile.ZipFile(archive_buffer, "w") as archive:
        archive.writestr("route.txt", "The route crosses the canyon.")
    message = EmailMessage()
    message["Subject"] = "Trip"
    message.set_content("The ferry leaves at noon.")
    message.add_attachment(archive_buffer.getvalue(), maintype="application", subtype="zip", filename="route.zip")
    path.write_bytes(message.as_bytes())


def write_documents(directory):
    directory.mkdir(parents=True)
    write_pdf(directory / "pages.pdf", [build_page_text("moon"), build_page_text("harbour")])
    write_scan(directory / "scan.png", "glacier")
    build_noise_image(0).save(directory / "photo.png")
    (directory / "hours.txt").write_text("The museum opens at nine | and closes at five.")
    (directory / "notes.md").write_text("# Garden\n\nPrune the roses in March.\n")
    (directory / "memo.rtf").write_text(r"{\rtf1\ansi A memo about the windmill.\par}")
    (directory / "page.html").write_text("<h1>Sea</h1><p>Tides <b>rise</b>.</p>")
    (directory / "stock.csv").write_text("Part,Count\nBolt,12\n")
    (directory / "empty-cell.csv").write_text("Name,Debit,Credit\nAcme,,500\n")
    write_word_documents(directory)
    write_presentation(directory / "talk.pptx")
    write_workbook(directory / "prices.xlsx")
    write_email(directory / "message.eml")
    write_opendocument(directory / "essay.odt", "text", "<text:p>An essay about the meadow.</text:p>")
    text_box = "<draw:text-box><text:p>A slide about the desert.</text:p></draw:text-box>"
    slide = f"<draw:page><draw:frame>{text_box}</draw:frame></draw:page>"
    write_opendocument(directory / "slides.odp", "presentation", slide)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    write_documents(output_directory / "documents")
    write_encoders(output_directory / "encoders")
