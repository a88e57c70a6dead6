"""Shortens a text to the parts that match a query."""

from sightrank.text.snippets import build_excerpt


def truncate_to_excerpt(query_text: str, text: str, max_bytes: int) -> str:
    """Return `text`, or its excerpt for `query_text` if it is longer than `max_bytes` in UTF-8."""
    if not exceeds_bytes(text, max_bytes):
        return text
    return truncate_to_bytes(build_excerpt(query_text, text, max_bytes), max_bytes)


def truncate_to_bytes(text: str, max_bytes: int) -> str:
    """Return the longest start of `text` that has at most `max_bytes` in UTF-8, without trailing whitespace."""
    encoded_text = text[:max_bytes].encode()[:max_bytes]
    return encoded_text.decode(errors="ignore").rstrip()


def exceeds_bytes(text: str, max_bytes: int) -> bool:
    """Return whether `text` has more than `max_bytes` in UTF-8, without encoding all of a long one."""
    return len(text[: max_bytes + 1].encode()) > max_bytes
