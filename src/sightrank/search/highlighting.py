"""Finds where in a hit the answer is: its snippet, and that snippet's boxes on the page."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from sightrank._util.scheduling import yield_to_scheduler
from sightrank.documents.inputs import Content
from sightrank.documents.regions import locate_snippet
from sightrank.encoders.models import PrecomputedEmbeddings, TextEncoder, split_text_chunks
from sightrank.errors import InputError
from sightrank.result import Hit
from sightrank.text import snippets

_MAX_EMBEDDED_WINDOWS = 8  # with more, only the windows of the best chunk are compared


def highlight_hit(
    hit: Hit, query: Content, content: Content, encoder: TextEncoder | None, embeddings: PrecomputedEmbeddings
) -> Hit:
    """Return `hit` with its regions. If no query term is in its snippet, `encoder` selects a better one."""
    yield_to_scheduler()
    snippet = hit.snippet or snippets.select_snippet(query.text, content.all_text)
    is_scored = hit.score is not None
    if is_scored and encoder and query.text and snippet and not snippets.find_match_spans(query.text, snippet):
        snippet = _find_most_similar_window(query.text, content.all_text, encoder, embeddings)

    boxes = []
    if snippet and content.images:
        with suppress(InputError):  # the file has just been deleted
            boxes = locate_snippet(content.images[0], content.extracted_texts[0], snippet)
    return replace(hit, snippet=snippet, regions=boxes)


def _find_most_similar_window(
    query_text: str, text: str, encoder: TextEncoder, embeddings: PrecomputedEmbeddings
) -> str:
    query_embedding = encoder.encode_query(query_text)
    windows = snippets.split_into_snippets(text)
    if len(windows) > _MAX_EMBEDDED_WINDOWS:
        (chunk_embeddings,) = encoder.get_embeddings([text], embeddings.text)
        best_chunk_index = int((chunk_embeddings @ query_embedding).argmax())
        windows = snippets.split_into_snippets(split_text_chunks(text)[best_chunk_index])
    if len(windows) == 1:
        return windows[0]

    cosines = [window_embeddings[0] @ query_embedding for window_embeddings in encoder.encode(windows)]
    return windows[int(np.argmax(cosines))]
