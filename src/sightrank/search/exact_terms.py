"""Finds the parts of a query that must match literally: quoted phrases, and codes such as part numbers."""

import re
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from sightrank.text.terms import extract_terms, extract_words

_QUOTED_PHRASE = re.compile(r'["“„«]([^"“”„«»]{2,200})["”“»]')
_COMPOUND_TOKEN = re.compile(r"[^\W_]+(?:[-./_][^\W_]+)*")
_YEAR = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
_OPTIONAL_SEPARATOR = r"[\W_]{0,3}"

_MAX_EXACT_TERMS = 8
_MIN_CODE_LENGTH = 5
_MAX_CODE_LENGTH = 60
_MIN_ALPHANUMERIC_CODE_DIGITS = 3
_MIN_NUMERIC_CODE_DIGITS = 4
_MAX_CODE_MATCHES = 20  # a code that occurs in more units, such as a form's number, identifies none of them


class ExactTerm(NamedTuple):
    """A quoted phrase, or a code."""

    text: str
    is_code: bool

    def find_candidate_units(self, postings: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the units in `postings` that have all its words in any order, or a joined spelling of a code."""
        empty_postings = np.empty(0, np.int64)
        words = extract_words(self.text)
        unit_groups = [empty_postings]
        if words:
            word_postings = [postings.get(word, empty_postings) for word in words]
            unit_groups.append(reduce(np.intersect1d, word_postings))
        if self.is_code:
            joined_terms = [term for term in extract_terms(self.text) if term not in words]
            unit_groups += [postings.get(term, empty_postings) for term in joined_terms]
        return np.unique(np.concatenate(unit_groups))

    def is_in_text(self, text: str) -> bool:
        """Return whether `text` contains the term, ignoring case, whitespace and punctuation."""
        characters = [re.escape(character) for character in self.text.casefold() if character.isalnum()]
        if not characters:
            return False
        pattern = _OPTIONAL_SEPARATOR.join(characters)
        # Not \b, because scripts without spaces have no word boundaries.
        return re.search(rf"(?<![a-z\d]){pattern}(?![a-z\d])", text.casefold()) is not None

    def is_selective(self, match_count: int) -> bool:
        """Return whether the term still identifies a unit if `match_count` units contain it."""
        return not self.is_code or match_count <= _MAX_CODE_MATCHES


def extract_exact_terms(query: str) -> list[ExactTerm]:
    """Return the quoted phrases in `query`, and then the codes outside them."""
    phrases = [ExactTerm(phrase, is_code=False) for phrase in _QUOTED_PHRASE.findall(query)]
    tokens = _COMPOUND_TOKEN.findall(_QUOTED_PHRASE.sub(" ", query))
    codes = [ExactTerm(token, is_code=True) for token in tokens if _is_code(token)]
    return (phrases + codes)[:_MAX_EXACT_TERMS]


def _is_code(token: str) -> bool:
    """Return whether `token` has the length of a code, and enough digits that aren't part of a year."""
    if not _MIN_CODE_LENGTH <= len(token) <= _MAX_CODE_LENGTH:
        return False
    digit_count = sum(character.isdecimal() for character in _YEAR.sub("", token))
    if any(character.isalpha() for character in token):
        return digit_count >= _MIN_ALPHANUMERIC_CODE_DIGITS
    return digit_count >= _MIN_NUMERIC_CODE_DIGITS
