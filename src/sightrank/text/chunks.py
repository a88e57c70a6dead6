"""Splits a text into chunks of similar length."""

_SEPARATORS = ("\n", ". ", "。", " ")  # in order of preference
_LOOKBACK_DIVISOR = 8  # a boundary moves back by at most 1/8 of a chunk


def split_into_chunks(text: str, chunk_count: int) -> list[str]:
    """Split `text` into chunks of about equal length. Each ends with a line, or else with a sentence or a word."""
    text_chunks = []
    start = 0
    for chunk_number in range(1, chunk_count + 1):
        stop = len(text) * chunk_number // chunk_count
        if chunk_number < chunk_count:
            lookback_chars = len(text) // chunk_count // _LOOKBACK_DIVISOR
            stop = _find_boundary(text, start, stop, lookback_chars)
        text_chunks.append(text[start:stop].strip())
        start = stop
    return text_chunks


def _find_boundary(text: str, start: int, stop: int, lookback_chars: int) -> int:
    """Return the offset after the preferred separator within `lookback_chars` of `stop`, or else `stop`."""
    for separator in _SEPARATORS:
        offset = text.rfind(separator, stop - lookback_chars, stop)
        if offset > start:
            return offset + 1
    return stop
