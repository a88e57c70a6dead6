"""The retrieval half of visual RAG: from a directory and a question to a message for any vision-language model.

python examples/visual_rag.py [QUESTION DIRECTORY]
"""

import base64
import io
import json
import sys
import tempfile
from pathlib import Path

from sightrank import Reranker

MAX_PAGES = 3
MIN_RELEVANCE = 0.05
MAX_IMAGE_SIDE_PIXELS = 1536
MAX_PRINTED_CHARACTERS = 110


def encode_data_url(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def build_message_content(reranker, question, directory):
    """Build a chat message's content from the PDF pages that best answer a question.

    Args:
        reranker: The `Reranker` to search with.
        question: The user's question.
        directory: The directory whose PDFs are searched.

    Returns:
        Content parts in OpenAI's chat format, with an image of each page, or None if no page reaches MIN_RELEVANCE.
    """
    result = reranker.search(question, directory, include="*.pdf", top_k=MAX_PAGES)
    page_hits = [hit for hit in result.top(MAX_PAGES, min_relevance=MIN_RELEVANCE) if hit.metadata["page"]]
    if not page_hits:
        return None

    content_parts = []
    for hit in page_hits:
        file_name = Path(hit.metadata["file"]).name
        image = result.candidates[hit.index].content.load(MAX_IMAGE_SIDE_PIXELS)
        content_parts.append({"type": "text", "text": f"{file_name}, page {hit.metadata['page']}:"})
        content_parts.append({"type": "image_url", "image_url": {"url": encode_data_url(image)}})

    content_parts.append({"type": "text", "text": f"Answer from these pages only. {question}"})
    return content_parts


def print_message(question, directory):
    content_parts = build_message_content(Reranker(), question, directory)
    if content_parts is None:
        print("No page seems to answer that.")
        return

    for part in content_parts:
        print(json.dumps(part)[:MAX_PRINTED_CHARACTERS])


def run_sample():
    from sample_report import write_report  # only the sample needs reportlab

    with tempfile.TemporaryDirectory() as directory:
        write_report(Path(directory, "garden.pdf"))
        print_message("What does a family ticket cost?", directory)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_message(*sys.argv[1:])
    else:
        run_sample()
