"""Tokenizes text into stemmed words and their alternative spellings."""

import re
import unicodedata
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import regex
import Stemmer

# The caches skip texts that are cheap to tokenize, or that would take too much memory.
_MIN_CACHED_TEXT_CHARS = 201
_MAX_CACHED_TEXT_CHARS = 19_999
_MAX_CACHED_TOKEN_CHARS = 100

_DIGIT_GROUP_SEPARATOR = "\0"  # replaces the space in "12 480", so that the number stays one token
_OUTER_PUNCTUATION = '"$%(),.:;'  # around a plain word or number, it makes no compound

# Scripts without spaces are matched by character.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[\p{{L}}\p{{M}}--[{_UNSPACED_SCRIPTS}\p{{Hangul}}]]+"
_WORD = regex.compile(rf"[[{_UNSPACED_SCRIPTS}]&&[\p{{L}}\p{{M}}]]|\p{{Hangul}}+|\d+|{_LETTERS}", regex.V1)
_ASCII_WORD = re.compile("[0-9]+|[A-Za-z]+")  # the same for ASCII text, and several times as fast
# For estimating a text's length in words. Two characters of a script without spaces count as one.
APPROXIMATE_WORD = regex.compile(rf"[{_UNSPACED_SCRIPTS}]{{1,2}}|[^\s{_UNSPACED_SCRIPTS}]+")
# Accents, vowel marks and stress marks, which users omit when they type. In other scripts, marks are letters.
_OPTIONAL_MARKS = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}\p{Syriac}\u0640])\p{Mn}+|[\u0300\u0301\u0640\p{Default_Ignorable_Code_Point}]"
)
_COMPOUND = regex.compile(rf"{_LETTERS}(?:\p{{Pd}}{_LETTERS})+", regex.V1)
_NUMERIC_CODE = regex.compile(r"\d+(?:[\p{Pd}/\0]\d+)+|\d+(?:\.\d+){2,}")
_GROUPED_NUMBER = regex.compile(r"(?<!\d)(\d{1,3}(?:[,.'’\0\u066c]\d{2,3})*[,.'’\0\u066c]\d{3})(?:[.,]\d\d?)?(?!\d)")
_LINE_END_HYPHEN = re.compile(r"[-\u2010](?<=\w.)\s+(?=\w)")
_DIGIT_GROUP_SPACE = re.compile(r" (?<=\d )(?=\d{3,4}\b)")
_ARABIC_ARTICLE = re.compile(
    "^(?:[\u0648\u0641\u0628\u0643]?\u0627\u0644|\u0644\u0644)(?=...)"
)  # al-, wal-, bil-, lil-
_STEMMER_BY_SCRIPT = {"LATIN": "english", "CYRILLIC": "russian", "ARABIC": "arabic", "GREEK": "greek"}
_STOPWORDS = frozenset(
    """a about after all also an and any are as at be been before being between both but by can could did do does
    each for from had has have he her his how i if in into is it its many me much my no not of on or our out s she
    should so some such t than that the their them then there these they this those to under up us was we were what
    when where which while who whom why will with would you your""".split()  # noqa: SIM905
)


class Token(NamedTuple):
    """The terms of one whitespace-delimited token.

    Attributes:
        words: Its stemmed words.
        variants: Its alternative spellings: a compound without hyphens, or a number without separators.
    """

    words: tuple[str, ...]
    variants: tuple[str, ...]


def extract_words(text: str) -> list[str]:
    """Return the stems of the words in `text`, without case, accents or English stop words."""
    words: list[str] = []
    for token in tokenize(text):
        words += token.words
    return words


def extract_terms(text: str) -> list[str]:
    """Return the terms under which `text` is indexed: its words and their alternative spellings."""
    terms: list[str] = []
    for token in tokenize(text):
        terms += token.words
        terms += token.variants
    return terms


def tokenize(text: str) -> list[Token]:
    """Split `text` at whitespace, and analyze each token. The result may be cached, so callers must not modify it."""
    # Several features tokenize the same page, and so may the next query.
    if _MIN_CACHED_TEXT_CHARS <= len(text) <= _MAX_CACHED_TEXT_CHARS:
        return _split_tokens_with_cache(text)
    return _split_tokens(text)


def _split_tokens(text: str) -> list[Token]:
    text = _LINE_END_HYPHEN.sub("-", text)
    text = _DIGIT_GROUP_SPACE.sub(_DIGIT_GROUP_SEPARATOR, text)
    return [
        _analyze_token_with_cache(token) if len(token) <= _MAX_CACHED_TOKEN_CHARS else _analyze_token(token)
        for token in text.split()
    ]


def _analyze_token(text: str) -> Token:
    if not text.isascii():
        text = _strip_optional_marks(text)
    word_pattern = _ASCII_WORD if text.isascii() else _WORD

    words: list[str] = []
    variants: list[str] = []
    for word in word_pattern.findall(text):
        if word.isdecimal():
            words.append(word if word.isascii() else _extract_ascii_digits(word))
        elif (
            "가" <= word[0] <= "힣" and len(word) > 1
        ):  # Korean attaches particles to words, so it is split into bigrams
            words += map("".join, pairwise(word))
            if len(word) == 2:  # perhaps one syllable and a particle
                variants.append(word[0])
        elif word.casefold() not in _STOPWORDS or (word.isupper() and len(word) > 1):  # "IT" and "WHO" are names
            words.append(_stem_word(word))

    if not text.strip(_OUTER_PUNCTUATION).isalnum():
        variants += _find_unseparated_spellings(text)
    return Token(tuple(words), tuple(sorted(set(variants))))


_split_tokens_with_cache = lru_cache(256)(_split_tokens)
_analyze_token_with_cache = lru_cache(100_000)(_analyze_token)


def _strip_optional_marks(text: str) -> str:
    decomposed_text = unicodedata.normalize("NFKD", text)
    return unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", decomposed_text))


def _find_unseparated_spellings(text: str) -> list[str]:
    """Return each compound in `text` without its hyphens, and each number without its separators."""
    spellings = []
    for compound in _COMPOUND.findall(text):
        letters = "".join(filter(str.isalpha, compound))
        spellings.append(_stem_word(letters))

    # Digit groups that a space separated may be one number, or several.
    for part in {text, *text.split(_DIGIT_GROUP_SEPARATOR)}:
        numbers = _NUMERIC_CODE.findall(part) + _GROUPED_NUMBER.findall(part)
        spellings += map(_extract_ascii_digits, numbers)
    return spellings


def _stem_word(word: str) -> str:
    script = "LATIN" if word.isascii() else unicodedata.name(word[0], "").partition(" ")[0]
    language = _STEMMER_BY_SCRIPT.get(script)
    if language is None:
        return word.casefold()
    if language == "arabic":  # Snowball gives a word different stems with and without its article
        word = _ARABIC_ARTICLE.sub("", word)
    return str(_get_stemmer(language).stemWord(word.casefold()))


@cache
def _get_stemmer(language: str) -> Stemmer.Stemmer:
    """Return a stemmer without a cache of its own. Threads may share that, because it holds the GIL."""
    return Stemmer.Stemmer(language, maxCacheSize=0)


def _extract_ascii_digits(text: str) -> str:
    """Return the decimal digits of any script in `text`, as ASCII."""
    if text.isascii():
        return "".join(filter(str.isdecimal, text))
    return "".join(str(unicodedata.decimal(character)) for character in text if character.isdecimal())
