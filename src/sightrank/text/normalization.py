"""Normalizes Unicode and whitespace, so that equivalent texts get equal scores."""

import json
import unicodedata
from enum import Enum, auto

import regex

# Ligatures, and font or width variants of letters and digits. NFKC on the whole text would turn 10² into 102.
_COMPATIBILITY_VARIANTS = regex.compile(
    r"[[\p{L}\p{N}]&&[\p{dt=Wide}\p{dt=Narrow}\p{dt=Font}\ufb00-\ufdff\ufe70-\ufeff]]+|[\u2f00-\u2fd5]", regex.V1
)
# Joiners and variation selectors stay: they are part of the spelling in some scripts, and of emoji.
_INVISIBLE_CHARACTER = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}\p{Noncharacter_Code_Point}\p{Cs}--[\u200c\u200d\p{VS}]]", regex.V1
)
_ANSI_ESCAPE = regex.compile(r"\x1b\[[\d;]*[mK]")  # in logs saved from a terminal
_CONTROLS_TO_SPACE = dict.fromkeys({*range(32), 127} - set(b"\n\r\x0b\x0c"), " ")
_COMBINING_MARK_BY_ACCENT = dict(
    zip("`´ˆ˜¯˘˙¨˚˝ˇ¸", "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", strict=True)
)
# TeX emits an accent as a separate character, before its letter. ` and ´ also serve as quotes and apostrophes.
_SPACING_ACCENT = regex.compile(
    r"([ˆ˜¯˘˙¨˚˝ˇ¸]|´(?=[^std]|$)(?!ll|re\b|ve\b|m\b)|(?<=\p{L})`(?=[aeiouı])|`(?=a\s)) ?(\p{Latin})"
)


class TextForm(Enum):
    """The normalization that a readout expects of its text."""

    ORIGINAL = auto()
    COLLAPSED = auto()  # whitespace is collapsed and nothing else, as in the paper
    SINGLE_LINE = auto()  # normalized, with whitespace collapsed
    PARAGRAPHS = auto()  # normalized, with one line for each paragraph


def format_text(text: str, form: TextForm) -> str:
    """Convert `text` to `form`."""
    match form:
        case TextForm.ORIGINAL:
            return text
        case TextForm.COLLAPSED:
            return collapse_whitespace(text)
        case TextForm.SINGLE_LINE:
            return collapse_whitespace(normalize_text(text))
        case TextForm.PARAGRAPHS:
            return unwrap_paragraphs(normalize_text(text))


def normalize_text(text: str) -> str:
    """Convert `text` to NFC without invisible characters. One line break separates lines, and two paragraphs."""
    if "\x1b" in text:
        text = _ANSI_ESCAPE.sub("", text)

    if text.isascii():
        text = text.translate(_CONTROLS_TO_SPACE)
    else:
        text = _normalize_unicode(text)

    text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    return regex.sub(r"\n\n\n+", "\n\n", text).strip()


def _normalize_unicode(text: str) -> str:
    text = text.replace("\u2029", "\n\n")  # the paragraph separator
    text = text.replace("\xad\n", "-\n").replace("\xad\r", "-\r")  # a soft hyphen is visible at the end of a line

    # Each substitution is slow, so it runs only if the text has one of its characters, which is rare.
    distinct_characters = "".join(set(text))
    if any(ord(character) in _CONTROLS_TO_SPACE for character in distinct_characters):
        text = text.translate(_CONTROLS_TO_SPACE)
    if _INVISIBLE_CHARACTER.search(distinct_characters):
        text = _INVISIBLE_CHARACTER.sub("", text)
    if _COMPATIBILITY_VARIANTS.search(distinct_characters):
        text = _COMPATIBILITY_VARIANTS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    if _COMBINING_MARK_BY_ACCENT.keys() & set(distinct_characters):
        text = _SPACING_ACCENT.sub(_compose_accent, text)
    return unicodedata.normalize("NFC", text)


def _compose_accent(match: regex.Match[str]) -> str:
    """Return the precomposed letter for a match of `_SPACING_ACCENT`, or the match itself if Unicode has none."""
    accent, letter = match.groups()
    composed_letter = unicodedata.normalize("NFC", letter.replace("ı", "i") + _COMBINING_MARK_BY_ACCENT[accent])
    return composed_letter if len(composed_letter) == 1 else match[0]


def unwrap_paragraphs(text: str) -> str:
    """Join the lines of each paragraph of a normalized `text`."""
    return "\n\n".join(paragraph.replace("\n", " ") for paragraph in text.split("\n\n"))


def collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace with one space, as the paper does."""
    return " ".join(text.split())


def replace_surrogates[T](value: T) -> T:
    """Replace each lone surrogate in a JSON value with "?". File names may have them, and UTF-8 can't encode them."""
    encoded_json = json.dumps(value, ensure_ascii=False).encode(errors="replace")
    sanitized_value: T = json.loads(encoded_json)
    return sanitized_value
