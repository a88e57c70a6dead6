"""Layout features: the pages and captions that a query refers to, and the positions of its words on a page."""

import math
import re
from functools import lru_cache

import numpy as np

from sightrank.scoring.features import FeatureValues
from sightrank.text.terms import extract_words

_PROXIMITY_WINDOW_WORDS = 12  # about one sentence or table row, without its stop words
_MAX_HEADING_WORDS = 10
_TITLE_LINE_COUNT = 6  # the first lines of a page always count as headings
_MARGIN_LINE_COUNT = 2  # the lines of a header, and of a footer
_LABEL_PREFIX_CHARS = 3  # so that "Fig." equals "Figure"
_MIN_DENSITY_TOKENS = 50  # so that a few numbers in a short text don't look like a table
_MIN_PAGE_LINES = 20  # likewise, for a few rows
_MIN_ROW_NUMBERS = 2
_MIN_PENALIZED_WORDS = 200
_MAX_PENALIZED_WORDS = 1200
_NUMERIC_CELL = re.compile(r"[$€£(\u2212-]*\d[\d,.]*[)%]*")
_CELL_SYMBOLS = frozenset("$€£%\u2014\u2013-")  # a unit that is set apart from its number, or an empty cell

_CARDINALS = """one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty""".split()  # noqa: SIM905
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth".split()  # noqa: SIM905
_NUMBER_BY_WORD = {word: number for number, word in (*enumerate(_CARDINALS, 1), *enumerate(_ORDINALS, 1))}

_PAGE = r"(?:pages?|pp?\.|pg\.?|slides?|seiten?|folie|p[aá]ginas?|pagina|страниц\w{1,2}|стр\.)"
_NUMBER = rf"(?:\d{{1,4}}|{'|'.join(_CARDINALS)})\b"
_PAGE_REFERENCE = re.compile(
    rf"\b{_PAGE}\s?(?:no\.?|number|#)?\s?(?P<list>{_NUMBER}(?:\s?(?:,|-|\u2013|and|or|to)\s?{_NUMBER}){{0,8}})"
    rf"|\b(?P<ordinal>{'|'.join(_ORDINALS)}|\d{{1,4}}(?=st|nd|rd|th))(?:st|nd|rd|th)? (?:page|slide)\b"
    r"|第\s?(?P<counted>\d{1,4})\s?[页頁]"
    r"|\b(?P<cover>(?:the|front) cover\b|(?:cover|front|title) (?:page|slide))",
    re.IGNORECASE,
)
_NUMBER_OR_ORDINAL = re.compile(rf"{_NUMBER}|{'|'.join(_ORDINALS)}")
_RANGE_SEPARATOR = re.compile(r"-|\u2013|to")
_PRINTED_PAGE_NUMBER = re.compile(rf"(?i)(?:{_PAGE}|-)?\s?(\d{{1,4}})(?:\s?(?:-|(?:of|/)\s?\d+))?")

_LABEL = (
    r"(?P<name>fig(?:ure)?|tab(?:le|elle|la|leau)?|abb(?:ildung)?|chart|exhibit|appendix|annex|section|chapter|unit|note"
    r"|item|part|step|algorithm|schedule|map|图|表|рис(?:унок)?|таблица)"
    r"\.?\s?(?P<number>\d{1,3}(?:[.-]\d{1,3}){0,3}(?!\d)|(?<=\s)(?-i:[A-Z]|[IVX]{2,4})\b)"
)
_CAPTION_REFERENCE = re.compile(rf"(?<![a-z]){_LABEL}", re.IGNORECASE)
_CAPTION = re.compile(rf"^{_LABEL}", re.IGNORECASE | re.MULTILINE)


def compute_layout_features(query: str, text: str, page_number: int | None) -> FeatureValues:
    """Compute the layout features of one candidate.

    Args:
        query: The query's text.
        text: The candidate's text, with its line breaks.
        page_number: The candidate's position in its file, from 1, or None if it is not a page.
    """
    lines = text.splitlines()
    query_words = set(extract_words(query))
    query_norm = max(1, len(query_words)) ** 0.5
    return {
        "named_page": float(_is_referenced_page(query, lines, page_number)),
        "named_caption": float(_has_referenced_caption(query, text)),
        "proximity": _count_window_matches(query_words, extract_words(text)) / query_norm,
        "heading": _count_heading_matches(query_words, lines) / query_norm,
        "table_rows": compute_table_row_share(lines),
        "length_penalty": _compute_length_penalty(text),
        "numbers": _compute_number_density(text),  # only calibrations up to format 3 have a weight for it
    }


def compute_table_row_share(lines: list[str]) -> float:
    """Return the fraction of a page's `lines` that are rows of a table of numbers."""
    return sum(map(_is_table_row, lines)) / max(_MIN_PAGE_LINES, len(lines))


@lru_cache(16)
def parse_page_references(query: str) -> frozenset[int]:
    """Return the page numbers that `query` refers to. The cover is page 1."""
    page_numbers: set[int] = set()
    for reference in _PAGE_REFERENCE.finditer(query):
        if reference["cover"]:
            page_numbers.add(1)
            continue

        number_text = reference[reference.lastgroup or 0].lower()
        numbers = [_parse_number(word) for word in _NUMBER_OR_ORDINAL.findall(number_text)]
        if len(numbers) == 2 and _RANGE_SEPARATOR.search(number_text):
            page_numbers.update(range(numbers[0], numbers[1] + 1))
        else:
            page_numbers.update(numbers)
    return frozenset(page_numbers)


def _parse_number(word: str) -> int:
    return _NUMBER_BY_WORD[word] if word in _NUMBER_BY_WORD else int(word)


def _is_referenced_page(query: str, lines: list[str], page_number: int | None) -> bool:
    referenced_pages = parse_page_references(query)
    if not referenced_pages:
        return False
    return not referenced_pages.isdisjoint({page_number, *_find_printed_page_numbers(lines)})


def _find_printed_page_numbers(lines: list[str]) -> set[int]:
    """Return the numbers in the page's header and footer, which may differ from its position in the file."""
    page_numbers = set()
    for line in lines[:_MARGIN_LINE_COUNT] + lines[-_MARGIN_LINE_COUNT:]:
        number_match = _PRINTED_PAGE_NUMBER.fullmatch(line)
        if number_match:
            page_numbers.add(int(number_match[1]))
    return page_numbers


def _has_referenced_caption(query: str, text: str) -> bool:
    referenced_labels = _find_labels(_CAPTION_REFERENCE, query)
    if not referenced_labels:
        return False
    return not referenced_labels.isdisjoint(_find_labels(_CAPTION, text))


def _find_labels(pattern: re.Pattern[str], text: str) -> set[tuple[str, str]]:
    """Return the type and number of each label, such as ("fig", "3") for "Figure 3"."""
    return {(label["name"][:_LABEL_PREFIX_CHARS].casefold(), label["number"]) for label in pattern.finditer(text)}


def _count_window_matches(query_words: set[str], words: list[str]) -> int:
    """Return the maximum number of distinct query words in any window of `words`."""
    positions_by_word: dict[str, list[int]] = {}
    for position, word in enumerate(words):
        if word in query_words:
            positions_by_word.setdefault(word, []).append(position)

    # A difference array over the windows' end positions. An occurrence counts until it leaves the window, or until
    # the word's next occurrence, so that each word counts once.
    count_deltas = np.zeros(len(words) + _PROXIMITY_WINDOW_WORDS + 1, int)
    for positions in positions_by_word.values():
        starts = np.array(positions)
        next_starts = [*positions[1:], len(count_deltas) - 1]
        stops = np.minimum(starts + _PROXIMITY_WINDOW_WORDS, next_starts)
        count_deltas[starts] += 1
        np.subtract.at(count_deltas, stops, 1)
    return int(count_deltas.cumsum().max())


def _count_heading_matches(query_words: set[str], lines: list[str]) -> int:
    """Return the maximum number of distinct query words in any heading."""
    headings = [line for index, line in enumerate(lines) if index < _TITLE_LINE_COUNT or _is_heading(line)]
    match_counts = [len(query_words.intersection(extract_words(heading))) for heading in headings]
    return max(match_counts, default=0)


def _is_heading(line: str) -> bool:
    """Detect a short, mostly capitalized line that ends with a letter, unlike a sentence or a table row."""
    words = line.split(maxsplit=_MAX_HEADING_WORDS)
    if not 0 < len(words) <= _MAX_HEADING_WORDS or not line[-1].isalpha():
        return False
    capitalized_count = sum(word[0].isupper() for word in words)
    return 2 * capitalized_count > len(words)


def _is_table_row(line: str) -> bool:
    """Detect a label that is followed by several numbers. A chart's labels and a paragraph's figures are not."""
    cells = [token for token in line.split() if token not in _CELL_SYMBOLS]
    if len(cells) <= _MIN_ROW_NUMBERS:
        return False
    return all(_NUMERIC_CELL.fullmatch(cell) for cell in cells[-_MIN_ROW_NUMBERS:])


def _compute_length_penalty(text: str) -> float:
    """Return a value up to 0 that falls with the text's length, since a long page has more matches by chance."""
    word_count = len(text.split(maxsplit=_MAX_PENALIZED_WORDS - 1))
    return math.log(_MIN_PENALIZED_WORDS / max(_MIN_PENALIZED_WORDS, word_count))


def _compute_number_density(text: str) -> float:
    """Return the fraction of tokens that start with a digit, after any currency sign or parenthesis."""
    tokens = text.split()
    number_count = sum(token.strip("$€£(%)")[:1].isdecimal() for token in tokens)
    return number_count / max(_MIN_DENSITY_TOKENS, len(tokens))
