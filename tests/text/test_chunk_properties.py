"""Invariants of chunks and snippets."""

from hypothesis import given
from hypothesis import strategies as st

from sightrank.encoders.models import split_text_chunks
from sightrank.text import snippets

texts = st.text("ab \n.字", max_size=4000)
queries = st.text("ab 字", max_size=8)


def remove_whitespace(text):
    return "".join(text.split())


@given(texts)
def test_chunks_are_contiguous(text):
    assert remove_whitespace("".join(split_text_chunks(text * 2))) in remove_whitespace(text * 2)


@given(texts, queries)
def test_snippet_is_short_quote(text, query):
    snippet = snippets.select_snippet(query, text)

    assert snippet in " ".join(text.split())
    assert len(snippet) <= snippets.MAX_SNIPPET_CHARS
    assert bool(snippet) == bool(text.strip())


@given(texts, queries)
def test_highlighted_segments_join_to_snippet(text, query):
    snippet = snippets.select_snippet(query, text)

    assert "".join(segment for segment, _ in snippets.split_at_matches(query, snippet)) == snippet
