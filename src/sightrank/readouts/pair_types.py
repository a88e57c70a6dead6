"""Classifies a query-candidate pair, to select its weights under the pointwise readout."""

import re
from enum import StrEnum

from sightrank.documents.inputs import Content
from sightrank.text.terms import APPROXIMATE_WORD

_MIN_PAGE_WORDS = 5  # an image with this much text counts as a page
_MAX_TEXTLESS_CHARACTERS = 1000  # bounds the prefix in which words are counted
_QUESTION = re.compile(r"[?？؟]|^(what|which|who|whose|when|where|why|how|list|write|describe|find)\b", re.IGNORECASE)  # noqa: RUF001


class PairType(StrEnum):
    """The modalities of a query and a candidate. The values are keys in calibrations, adapters and journals."""

    TEXT = "text"  # a text query and a text
    PAGE = "page"  # a text query and an image of a document
    PHOTO = "photo"  # a text query and any other image
    CAPTION = "caption"  # an image query and a text
    IMAGE_PAIR = "picture pair"  # an image query and an image
    MIXED_PAIR = "mixed pair"  # a query with both image and text, and an image


def classify_pair(query: Content, candidate: Content) -> PairType:
    """Classify a pair by its contents. The query's wording matters only for a handle from release 0.2.0."""
    if query.images:
        if not candidate.images:
            return PairType.CAPTION
        return PairType.MIXED_PAIR if query.text else PairType.IMAGE_PAIR
    if not candidate.images:
        return PairType.TEXT

    page_flags = [extracted_text.is_page for extracted_text in candidate.extracted_texts]
    if any(page_flags) or has_page_length(candidate.text):
        return PairType.PAGE
    # A handle from release 0.2.0 that has no text doesn't record whether it is a page.
    if None in page_flags and is_question(query.text):
        return PairType.PAGE
    return PairType.PHOTO


def is_textless_page(page: Content) -> bool:
    """Return whether a page has too little text to be ranked by it, as with a photo in a PDF."""
    if any(extracted_text.read_warning or extracted_text.is_page is None for extracted_text in page.extracted_texts):
        return False  # it has text that couldn't be read
    return len(APPROXIMATE_WORD.findall(page.all_text[:_MAX_TEXTLESS_CHARACTERS])) < _MIN_PAGE_WORDS


def has_page_length(text: str) -> bool:
    """Return whether `text` has enough words for its image to count as a page."""
    return len(text.split(maxsplit=_MIN_PAGE_WORDS)) >= _MIN_PAGE_WORDS


def is_question(text: str) -> bool:
    """Return whether `text` has a question mark, or opens like an English question or request."""
    return bool(_QUESTION.search(text))
