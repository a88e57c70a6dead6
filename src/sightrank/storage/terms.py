"""Encodes terms and their frequencies as FTS5 tokens, so that a posting list alone gives BM25 for any set of units."""

from collections import Counter
from collections.abc import Iterable

import xxhash

TERM_FREQUENCIES = (1, 2, 4, 8, 16)  # a term's frequency in a unit is rounded down to one of these
_HASH_HEX_DIGITS = 11


def encode_token(term: str, frequency: int) -> str:
    """Return the frequency's bucket, followed by a hash: FTS5 retains a deleted token until its segments merge."""
    term_hash = xxhash.xxh3_64_hexdigest(term.encode())[:_HASH_HEX_DIGITS]
    return f"{frequency.bit_length()}{term_hash}"


def encode_terms(terms: Iterable[str]) -> str:
    """Return the value of `terms.tokens` for a unit, with one token for each distinct term."""
    max_frequency = TERM_FREQUENCIES[-1]
    return " ".join(encode_token(term, min(count, max_frequency)) for term, count in Counter(terms).items())
