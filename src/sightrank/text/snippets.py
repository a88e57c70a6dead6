"""Selects the sentences of a text that best match a query, and locates the query's terms in them."""

import math
import re
from collections import Counter
from itertools import chain, pairwise

from sightrank.text.bm25 import Bm25, select_top_k
from sightrank.text.chunks import split_into_chunks
from sightrank.text.normalization import collapse_whitespace
from sightrank.text.terms import extract_terms

type Span = tuple[int, int]  # start and stop offsets, in characters

MAX_SNIPPET_CHARS = 280
_MAX_SCANNED_CHARS = 100_000
_MAX_EXCERPT_PASSAGES = 4
_FIRST_SEGMENT_BONUS = 0.5  # the extra weight of the terms in a snippet's first segment

_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|[。！？]|(?=\n\n)|\Z)", re.DOTALL)  # noqa: RUF001
_LINE = re.compile(r"\S(?:[^\n]{0,139}(?=\n|\Z)|[^\n]{0,99}(?=\s)|[^\n]{0,69})")
_TOKEN = re.compile(r"[\u2e80-\u9fff\u0e00-\u0e7f]|[^\s\u2e80-\u9fff\u0e00-\u0e7f]+")
_WITHOUT_OUTER_PUNCTUATION = re.compile(r"\w(?:.*\w)?", re.DOTALL)


def select_snippet(query: str, text: str) -> str:
    """Return the snippet of `text` that best matches `query`, or the first one if none matches.

    The snippet starts at a segment that has a query term. A term weighs less the more segments have it.
    """
    segments = _find_segments(text)
    if not segments:
        return ""

    query_terms = set(extract_terms(query))
    matches_by_segment = [query_terms.intersection(extract_terms(text[start:stop])) for start, stop in segments]
    segment_frequencies = Counter(chain.from_iterable(matches_by_segment))

    def sum_weights(terms: set[str]) -> float:
        # Sorted, so that rounding doesn't depend on the hash seed.
        return sum(segment_frequencies[term] ** -0.5 for term in sorted(terms))

    def score_snippet(start_index: int) -> float:
        stop_index = _find_stop_index(segments, start_index)
        snippet_terms = set[str]().union(*matches_by_segment[start_index:stop_index])
        return sum_weights(snippet_terms) + _FIRST_SEGMENT_BONUS * sum_weights(matches_by_segment[start_index])

    matching_indices = [index for index, matches in enumerate(matches_by_segment) if matches]
    best_index = max(matching_indices, key=score_snippet, default=0)
    return _join_segments(text, segments[best_index : _find_stop_index(segments, best_index)])


def split_into_snippets(text: str) -> list[str]:
    """Split `text` into consecutive snippets."""
    segments = _find_segments(text)
    snippets = []
    start_index = 0
    while start_index < len(segments):
        stop_index = _find_stop_index(segments, start_index)
        snippets.append(_join_segments(text, segments[start_index:stop_index]))
        start_index = stop_index
    return snippets


def _find_segments(text: str) -> list[Span]:
    """Return the spans of the sentences. One that exceeds a snippet's length, such as a table, is split into lines."""
    segments = []
    for sentence in _SENTENCE.finditer(text, 0, _MAX_SCANNED_CHARS):
        if len(sentence[0]) <= MAX_SNIPPET_CHARS:
            segments.append(sentence.span())
        else:
            segments.extend(line.span() for line in _LINE.finditer(text, *sentence.span()))
    return segments


def _find_stop_index(segments: list[Span], start_index: int) -> int:
    """Return the index after the last segment that fits in a snippet that starts at `start_index`."""
    max_offset = segments[start_index][0] + MAX_SNIPPET_CHARS
    stop_index = start_index + 1
    while stop_index < len(segments) and segments[stop_index][1] <= max_offset:
        stop_index += 1
    return stop_index


def _join_segments(text: str, segments: list[Span]) -> str:
    start = segments[0][0]
    stop = segments[-1][1]
    return collapse_whitespace(text[start:stop])


def build_excerpt(query: str, text: str, target_bytes: int) -> str:
    """Reduce a longer `text` to about `target_bytes`: its first passage, and those that best match `query`.

    If they all lie within the first `target_bytes`, return `text` unchanged, for the caller to truncate.
    """
    passage_count = math.ceil(len(text.encode()) * _MAX_EXCERPT_PASSAGES / target_bytes)
    passages = split_into_chunks(text, passage_count)
    scores = Bm25(passages).compute_scores(query)

    selected_indices = [0]
    for index in select_top_k(scores, _MAX_EXCERPT_PASSAGES - 1):
        if index != 0 and scores[index]:
            selected_indices.append(index)

    if max(selected_indices) < _MAX_EXCERPT_PASSAGES:
        return text
    return "\n\n".join(passages[index] for index in selected_indices)


def find_match_spans(query: str, snippet: str) -> list[Span]:
    """Return the span of each run of query terms in `snippet`. Matches with only whitespace between are merged."""
    query_terms = set(extract_terms(query))
    spans: list[Span] = []
    for token in _TOKEN.finditer(snippet):
        if query_terms.isdisjoint(extract_terms(token[0])):
            continue
        word = _WITHOUT_OUTER_PUNCTUATION.search(snippet, *token.span())
        if word is None:
            continue

        start, stop = word.span()
        if spans and not snippet[spans[-1][1] : start].strip():
            start, _ = spans.pop()
        spans.append((start, stop))
    return spans


def split_at_matches(query: str, snippet: str) -> list[tuple[str, bool]]:
    """Split `snippet` into consecutive parts, and pair each with whether it matches `query`."""
    boundaries = [0, *chain.from_iterable(find_match_spans(query, snippet)), len(snippet)]
    parts = []
    for index, (start, stop) in enumerate(pairwise(boundaries)):
        if start < stop:
            is_match = index % 2 == 1
            parts.append((snippet[start:stop], is_match))
    return parts
