"""Locates a snippet on a page."""

import re
from difflib import SequenceMatcher

from sightrank.documents.extracted_text import (
    Box,
    ExtractedText,
    TextSpan,
    map_box_to_parent,
    measure_box,
    unrotate_box,
)
from sightrank.documents.lazy_image import LazyImage
from sightrank.text.normalization import normalize_text

_MAX_WORDS = 20_000
_MAX_FUZZY_SEARCH_LETTERS = 50_000
_MIN_FUZZY_MATCH_LETTERS = 8

# When a word continues a line: gaps are fractions of the page, and overlaps are fractions of the line's thickness.
_MAX_HORIZONTAL_GAP = 0.1
_MIN_VERTICAL_OVERLAP = 0.3
_MAX_VERTICAL_GAP = 0.03
_MIN_HORIZONTAL_OVERLAP = 0.5
_MIN_VERTICAL_LINE_ASPECT_RATIO = 1.5


def locate_snippet(image: LazyImage, extracted_text: ExtractedText, snippet: str) -> list[Box]:
    """Return a box for each line of `snippet` in `image`. Hyphens, spaces and other punctuation may differ."""
    words = locate_words(image, extracted_text)[:_MAX_WORDS]
    boxes: list[Box] = []
    for word_index in _match_words(words, snippet):
        word_box = words[word_index].box
        if boxes and _is_same_line(boxes[-1], word_box):
            boxes[-1] = _merge_boxes(boxes[-1], word_box)
        else:
            boxes.append(word_box)
    return boxes


def locate_words(image: LazyImage, extracted_text: ExtractedText) -> list[TextSpan]:
    """Return every word with its box. A text layer's boxes are read on demand, because they cost more than its text."""
    words = image.read_layer_words() if extracted_text.includes_text_layer else []
    for line in extracted_text.lines:
        for match in re.finditer(r"\S+", line.text):
            # All characters of a line are assumed to be equally wide.
            upright_box = (match.start() / len(line.text), 0.0, match.end() / len(line.text), 1.0)
            box_in_line = unrotate_box(upright_box, extracted_text.rotation)
            words.append(TextSpan(normalize_text(match[0]), map_box_to_parent(box_in_line, line.box)))
    return words


def _match_words(words: list[TextSpan], snippet: str) -> list[int]:
    """Return the indices of the words that `snippet` covers, comparing only letters and digits."""
    letters_by_word = [_extract_letters(word.text) for word in words]
    word_index_by_offset: list[int] = []
    for word_index, letters in enumerate(letters_by_word):
        word_index_by_offset += [word_index] * len(letters)

    word_indices: list[int] = []
    for span in _find_matching_spans("".join(letters_by_word), _extract_letters(snippet)):
        word_indices += word_index_by_offset[span]
    return list(dict.fromkeys(word_indices))


def _find_matching_spans(page_letters: str, snippet_letters: str) -> list[slice]:
    """Return the span of the first exact match in `page_letters`, or else the spans of long partial matches."""
    if not snippet_letters:
        return []

    start = page_letters.find(snippet_letters)
    if start >= 0:
        return [slice(start, start + len(snippet_letters))]

    matcher = SequenceMatcher(None, page_letters[:_MAX_FUZZY_SEARCH_LETTERS], snippet_letters, autojunk=False)
    blocks = matcher.get_matching_blocks()
    return [slice(block.a, block.a + block.size) for block in blocks if block.size >= _MIN_FUZZY_MATCH_LETTERS]


def _extract_letters(text: str) -> str:
    return "".join(filter(str.isalnum, text))


def _is_same_line(line_box: Box, word_box: Box) -> bool:
    """Return whether the word continues the line, horizontally or, on a sideways page, vertically."""
    line_left, line_top, line_right, line_bottom = line_box
    word_left, word_top, word_right, word_bottom = word_box
    line_width, line_height = measure_box(line_box)
    # A negative overlap is a gap.
    horizontal_overlap = min(line_right, word_right) - max(line_left, word_left)
    vertical_overlap = min(line_bottom, word_bottom) - max(line_top, word_top)

    is_same_row = vertical_overlap > _MIN_VERTICAL_OVERLAP * min(line_height, word_bottom - word_top)
    if is_same_row and horizontal_overlap > -_MAX_HORIZONTAL_GAP:
        return True

    is_vertical_line = line_height > _MIN_VERTICAL_LINE_ASPECT_RATIO * line_width
    is_same_column = horizontal_overlap > _MIN_HORIZONTAL_OVERLAP * line_width
    return is_vertical_line and is_same_column and vertical_overlap > -_MAX_VERTICAL_GAP


def _merge_boxes(first_box: Box, second_box: Box) -> Box:
    """Return the smallest box that contains both."""
    lefts, tops, rights, bottoms = zip(first_box, second_box, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)
