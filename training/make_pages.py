"""Write a labelled set of generated reports, accounts, papers, manuals and slides.

python training/make_pages.py DIR [--documents 32] [--seed 0]
"""

import argparse
import random
from collections import defaultdict
from itertools import batched
from pathlib import Path

from document_context import Block, DocumentContext
from figure_blocks import MIN_SLIDE_FONT_SIZE, generate_chart, generate_data_table, generate_flow_chart
from labelled_sets import LabelledSetWriter
from lexicon import DEVICES, FIELDS, QUESTION_SUFFIXES, RATIOS, STATEMENTS, TASKS, split_entries
from reportlab.lib import colors
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Frame, KeepInFrame
from text_blocks import (
    generate_bullet_list,
    generate_commentary,
    generate_contact_details,
    generate_cover,
    generate_fact,
    generate_financial_question,
    generate_procedure,
    generate_prose,
    generate_specifications,
    generate_statement,
    generate_table_of_contents,
)

from sightrank import pdf_pages

# In points.
LETTER_SIZE = (612, 792)
SLIDE_SIZE = (800, 450)
MARGIN = 50

SLIDE_BACKGROUNDS = ["white", "ivory", "aliceblue", "lavender"]

# An entry that is repeated in one of these lists is proportionally more frequent.
DOCUMENT_TYPE_CYCLE = ["report", "accounts", "paper", "slides", "report", "manual", "accounts", "slides"]
REPORT_BLOCKS = [*[generate_chart] * 2, generate_data_table, generate_flow_chart, generate_bullet_list, generate_fact]
PAPER_BLOCKS = [generate_chart, *[generate_data_table] * 2, generate_flow_chart, generate_fact]
ACCOUNTS_BLOCKS = [*[generate_fact] * 2, generate_data_table]
SLIDE_BLOCKS = [*[generate_chart] * 3, generate_data_table, generate_flow_chart, generate_bullet_list]


def generate_random_blocks(context, block_generators, count):
    return [context.rng.choice(block_generators)(context) for _ in range(count)]


def generate_text_page(context, main_blocks, generate_filler=generate_prose):
    """Return `main_blocks`, shuffled among filler paragraphs and up to two facts."""
    rng = context.rng
    filler_count = rng.randint(2, 5)
    if not main_blocks:
        filler_count += 3

    blocks = main_blocks + [generate_filler(context) for _ in range(filler_count)]
    blocks += [generate_fact(context) for _ in range(rng.randrange(3))]
    return rng.sample(blocks, len(blocks))


def generate_report(context):
    title = f"The State of {context.field_name.title()} {context.year}"
    pages = [[generate_cover(context, title)], [generate_table_of_contents(context)]]
    for _ in range(9):
        blocks = generate_random_blocks(context, REPORT_BLOCKS, context.rng.choice([0, 1, 1, 2]))
        pages.append(generate_text_page(context, blocks))
    pages.append(generate_text_page(context, [generate_contact_details(context)]))
    return pages


def generate_paper(context):
    title = f"{context.generate_name()}: A Study of {context.field_name.title()}"
    pages = [[generate_cover(context, title), *generate_text_page(context, [])]]
    for _ in range(10):
        blocks = generate_random_blocks(context, PAPER_BLOCKS, context.rng.randrange(3))
        pages.append(generate_text_page(context, blocks))
    return pages


def generate_statement_pages(context):
    """Generate a page for each financial statement. A ratio's question is answered by every page that it needs."""
    pages_by_type = {statement_type: [generate_statement(context, statement_type)] for statement_type in STATEMENTS}
    for statement_types, ratios in RATIOS.items():
        for ratio in context.rng.sample(split_entries(ratios), 3):
            question = generate_financial_question(context, ratio)
            for statement_type in statement_types.split():
                pages_by_type[statement_type].append(Block([], [question]))
    return list(pages_by_type.values())


def generate_accounts(context):
    statement_pages = generate_statement_pages(context)

    note_pages = []
    for _ in range(7):
        blocks = generate_random_blocks(context, ACCOUNTS_BLOCKS, context.rng.randrange(3))
        note_pages.append(generate_text_page(context, blocks, generate_commentary))

    cover_page = [generate_cover(context, f"{context.organization} Annual Report"), generate_contact_details(context)]
    return [cover_page, *note_pages[:4], *statement_pages, *note_pages[4:]]


def generate_manual(context):
    device = context.rng.choice(DEVICES)
    procedures = [generate_procedure(context, task) for task in context.rng.sample(TASKS, 16)]

    cover_page = [generate_cover(context, f"{context.organization} {device} guide")]
    last_page = [generate_specifications(context, device), generate_contact_details(context)]
    return [cover_page, *batched(procedures, 2, strict=True), last_page]


def generate_slides(context):
    cover = generate_cover(context, f"Trends in {context.field_name}")
    blocks = [cover, *generate_random_blocks(context, SLIDE_BLOCKS, 11)]
    return [[block] for block in blocks]


# Each returns a list of pages, and a page is a sequence of blocks.
DOCUMENT_GENERATORS = {
    "report": generate_report,
    "paper": generate_paper,
    "accounts": generate_accounts,
    "manual": generate_manual,
    "slides": generate_slides,
}


def draw_page(canvas, context, blocks, page_size, background):
    width, height = page_size
    canvas.setFillColor(colors.toColor(background))
    canvas.rect(0, 0, width, height, stroke=0, fill=1)

    canvas.setFillColor(colors.black)
    canvas.setFont(context.font, context.font_size)
    canvas.drawString(MARGIN, height - 30, f"{context.organization} {context.year}")
    canvas.drawCentredString(width / 2, 25, str(canvas.getPageNumber()))

    flowables = []
    for block in blocks:
        flowables += block.flowables
    frame = Frame(MARGIN, MARGIN, context.frame_width, height - 2 * MARGIN)
    frame.addFromList([KeepInFrame(0, 0, flowables, mode="shrink")], canvas)
    canvas.showPage()


def write_document(path, document_type, rng):
    """Write a PDF, and return the numbers of the pages that answer each of its questions."""
    is_slides = document_type == "slides"
    page_size = SLIDE_SIZE if is_slides else LETTER_SIZE
    font_size = rng.uniform(MIN_SLIDE_FONT_SIZE, 18) if is_slides else rng.uniform(8.5, 11.5)
    context = DocumentContext(rng, rng.choice(list(FIELDS)), font_size, frame_width=page_size[0] - 2 * MARGIN)
    background = rng.choice(SLIDE_BACKGROUNDS) if is_slides else "white"
    pages = DOCUMENT_GENERATORS[document_type](context)

    canvas = Canvas(str(path), page_size, invariant=True)
    answer_pages = defaultdict(list)
    for page_number, blocks in enumerate(pages, 1):
        draw_page(canvas, context, blocks, page_size, background)
        for block in blocks:
            for question in block.questions:
                answer_pages[question].append(page_number)
    canvas.save()
    return answer_pages


def write_generated_set(output_directory, documents, seed):
    """Write a labelled set of generated PDFs.

    Args:
        output_directory: Receives docs/*.pdf, corpus.jsonl, queries.jsonl, qrels.txt and first_stage.run.
        documents: The number of PDFs.
        seed: The random seed. The same seed gives the same files.
    """
    rng = random.Random(seed)
    set_writer = LabelledSetWriter()
    (output_directory / "docs").mkdir(parents=True, exist_ok=True)

    for index in range(documents):
        document_type = DOCUMENT_TYPE_CYCLE[index % len(DOCUMENT_TYPE_CYCLE)]
        name = f"{document_type}-{index}"
        path = output_directory / f"docs/{name}.pdf"

        answer_pages = write_document(path, document_type, rng)
        answer_pages = {question + rng.choice(QUESTION_SUFFIXES): pages for question, pages in answer_pages.items()}
        page_texts = [page.content.text for page in pdf_pages(path)]
        set_writer.add_document(name, page_texts, answer_pages)

    set_writer.write_files(output_directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--documents", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    write_generated_set(arguments.output_directory, arguments.documents, arguments.seed)


if __name__ == "__main__":
    main()
