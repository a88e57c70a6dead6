"""Detects English text, and garbled text from a font whose character codes map to the wrong letters."""

import threading
import unicodedata
from functools import cache, lru_cache
from typing import Any

import regex

from sightrank._util.forks import PerProcess

_MAX_LANGUAGE_SAMPLE_CHARS = 1500
_ENGLISH_MARKERS = frozenset("the and with from that this what which how who does were are for its total".split())  # noqa: SIM905
_WORDS_PER_ENGLISH_MARKER = 25  # a text with more markers than this rate is English
_MIN_IDENTIFIABLE_ASCII_WORDS = 4
# Another language's lead over English in log-likelihood. Names and keywords in English queries reach 25.
_MIN_NON_ENGLISH_MARGIN = 28
_WORDS_PER_MARGIN = 10  # the required lead grows in proportion beyond this length

_MAX_SAMPLE_WORDS = 120
_MAX_WORD_CHARS = 40
_MIN_SAMPLE_CHARS = 12
_MIN_SPELLING_LETTERS = 3
_MAX_INVALID_FRACTION = 0.1
_MAX_SYMBOLS_PER_ALPHANUMERIC = 1.5
_SYMBOL_ALLOWANCE = 50
_MIN_COMMON_HAN_FRACTION = 0.75
_MAX_IMPLAUSIBLE_WORD_FRACTION = 0.25
# Vowels are a third to a half of the letters in Latin-script languages, and about a fifth in a scrambled alphabet.
_MIN_VOWEL_FRACTION = 0.28
_VOWELS = "aeiouyæøıə"
_LEADER_CHARACTERS = "._-"  # as in a table of contents

_INVALID_CHARACTER = regex.compile(r"[\p{Co}\p{Cn}\p{Cc}\ufffd]")
_LATIN_LETTER = regex.compile(r"\p{Latin}")
_HAN_CHARACTER = regex.compile(r"\p{Han}")
_MIXED_SCRIPTS = regex.compile(
    r"(?=.*[\p{Greek}\p{Cyrillic}\p{Armenian}\p{Arabic}\p{Hebrew}\p{Thai}\p{Devanagari}])(?=.*\p{Latin}{2})"
)
# Six consecutive consonants, a symbol between letters, or two case changes.
_IMPLAUSIBLE_SPELLING = regex.compile(
    r"(?i:[b-df-hj-np-tv-xz]{6})|\p{L}[\p{S}\[\]{}\\#%*!?;\"]+\p{L}|\p{Ll}\p{Lu}\p{Ll}?\p{Lu}"
)
_COMMON_HAN_ENCODINGS = ("gb2312", "big5", "shift_jis")

_get_identifier_lock = PerProcess(threading.Lock)


def is_english(text: str) -> bool:
    """Return whether `text` is English. An uncertain case counts as English."""
    return _is_english_sample(text[:_MAX_LANGUAGE_SAMPLE_CHARS].lower())


@lru_cache(1024)
def _is_english_sample(sample: str) -> bool:
    words = regex.findall(r"\p{L}+", sample)

    # The identifier takes half a second to load. These two shortcuts avoid that for most English text.
    marker_count = sum(word in _ENGLISH_MARKERS for word in words)
    if marker_count > len(words) / _WORDS_PER_ENGLISH_MARKER:
        return True
    if len(words) < _MIN_IDENTIFIABLE_ASCII_WORDS and sample.isascii():
        return True

    log_likelihoods = dict(_load_language_identifier().rank(" ".join(words)))
    margin = max(log_likelihoods.values()) - log_likelihoods["en"]
    return bool(margin < _MIN_NON_ENGLISH_MARGIN * max(1, len(words) / _WORDS_PER_MARGIN))


def preload_language_identifier() -> None:
    """Start to load the identifier in a thread, so that `is_english` doesn't wait for its decompression."""
    if not _read_language_identifier.cache_info().currsize:
        threading.Thread(target=_load_language_identifier, daemon=True).start()


def _load_language_identifier() -> Any:
    with _get_identifier_lock():
        return _read_language_identifier()


@cache
def _read_language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)


def is_garbled(text: str) -> bool:
    """Return whether `text` is in no language. A false positive costs only an OCR pass, which confirms the text."""
    words = _sample_words(text)
    sample = "".join(words)
    if len(sample) < _MIN_SAMPLE_CHARS:
        return len(_INVALID_CHARACTER.findall(sample)) > len(sample) / 2

    if _has_invalid_characters(words, len(sample)) or _has_excess_symbols(sample):
        return True

    han_characters = "".join(_HAN_CHARACTER.findall(sample))
    if len(han_characters) >= _MIN_SAMPLE_CHARS:
        return _has_rare_han_characters(han_characters)
    return _has_implausible_spellings(words) or _has_scrambled_latin_alphabet(sample)


def _sample_words(text: str) -> list[str]:
    """Return evenly spaced words of `text`."""
    words = text.split()
    stride = len(words) // _MAX_SAMPLE_WORDS + 1
    return [word[:_MAX_WORD_CHARS] for word in words[::stride]]


def _has_invalid_characters(words: list[str], character_count: int) -> bool:
    # An invalid character that stands alone is a bullet from a symbol font.
    invalid_count = sum(len(_INVALID_CHARACTER.findall(word)) for word in words if len(word) > 1)
    return invalid_count > _MAX_INVALID_FRACTION * character_count


def _has_excess_symbols(sample: str) -> bool:
    symbol_count = sum(not character.isalnum() and character not in _LEADER_CHARACTERS for character in sample)
    alphanumeric_count = sum(map(str.isalnum, sample))
    return symbol_count > _MAX_SYMBOLS_PER_ALPHANUMERIC * alphanumeric_count + _SYMBOL_ALLOWANCE


def _has_rare_han_characters(han_characters: str) -> bool:
    """Detect glyph ids that were decoded as code points. The legacy encodings have only the common characters."""
    encoded_bytes = max(len(han_characters.encode(encoding, "ignore")) for encoding in _COMMON_HAN_ENCODINGS)
    common_count = encoded_bytes / 2
    return common_count < _MIN_COMMON_HAN_FRACTION * len(han_characters)


def _has_implausible_spellings(words: list[str]) -> bool:
    long_words = [word for word in words if sum(map(str.isalpha, word)) >= _MIN_SPELLING_LETTERS]
    implausible_count = 0
    for word in long_words:
        if _IMPLAUSIBLE_SPELLING.search(word) or (not word.isascii() and _MIXED_SCRIPTS.match(word)):
            implausible_count += 1
    return implausible_count > _MAX_IMPLAUSIBLE_WORD_FRACTION * len(long_words) + 1


def _has_scrambled_latin_alphabet(sample: str) -> bool:
    """Detect too few vowels, or a majority of accented letters, in a sample that is at least one third Latin."""
    letters = "".join(_LATIN_LETTER.findall(sample)).lower()
    if len(letters) < 2 * _MIN_SAMPLE_CHARS or len(letters) < len(sample) / 3:
        return False

    vowel_count = sum(letter in _VOWELS for letter in unicodedata.normalize("NFD", letters))
    ascii_count = len(letters.encode("ascii", "ignore"))
    return vowel_count < _MIN_VOWEL_FRACTION * len(letters) or ascii_count < len(letters) / 2
