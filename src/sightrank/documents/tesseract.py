"""Runs the user's Tesseract installation, for the scripts that the bundled OCR model doesn't support."""

import io
import logging
import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from statistics import fmean

import numpy as np
from PIL import Image

from sightrank.documents.extracted_text import OcrResult, TextSpan, unrotate_box
from sightrank.documents.sandbox import has_faulted
from sightrank.errors import build_transient_error

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 120
_MIN_MEAN_CONFIDENCE = 70  # of 100
_MAX_LANGUAGES = 4  # each costs a recognition pass
_TSV_COLUMN_COUNT = 12
_ENGLISH = "eng"
_NON_LANGUAGE_MODELS = ("osd", "equ", "snum")
# For any other script that Tesseract detects, the language code is the first three letters of the script's name.
_LANGUAGES_BY_SCRIPT = {
    "Cyrillic": ("rus", "ukr", "bul", "srp", "bel", "mkd", "kaz"),
    "Greek": ("ell",),
    "Arabic": ("ara", "fas", "urd"),
    "Devanagari": ("hin", "mar", "nep"),
    "Armenian": ("hye",),
    "Georgian": ("kat",),
    "Hangul": ("kor",),
    "Latin": (),
}


@dataclass(frozen=True)
class _TsvWord:
    """A row of Tesseract's TSV output."""

    line_key: tuple[str, ...]  # the block, paragraph and line numbers
    geometry: tuple[float, ...]  # left, top, width and height, in pixels
    confidence: float
    text: str


@cache
def list_languages() -> list[str]:
    """Return the codes of the installed languages. The list is empty if Tesseract is not installed."""
    model_names = _run_tesseract("--list-langs").splitlines()[1:]  # the first line is a heading
    return [name for name in model_names if name not in _NON_LANGUAGE_MODELS]


def recognize_lines(image: Image.Image) -> OcrResult | None:
    """Recognize the lines in `image`, or return None if no installed language reads it with enough confidence.

    Raises:
        InputError: If Tesseract was killed. The error is transient.
    """
    non_english_languages = [language for language in list_languages() if language != _ENGLISH]
    if not non_english_languages:
        return None

    detected_rotation, script = _detect_rotation_and_script(image)
    script_languages = _LANGUAGES_BY_SCRIPT.get(script, (script[:3].lower(),))
    installed_script_languages = [language for language in script_languages if language in non_english_languages]

    attempts = [(detected_rotation, installed_script_languages or non_english_languages)]
    # The detection is often wrong for an image with few words.
    fallback_attempt = (0, non_english_languages)
    if fallback_attempt not in attempts:
        attempts.append(fallback_attempt)

    for rotation, attempt_languages in attempts:
        upright_lines = _recognize_upright_lines(image.rotate(rotation, expand=True), attempt_languages)
        if upright_lines:
            lines = [TextSpan(line.text, unrotate_box(line.box, rotation)) for line in upright_lines]
            return OcrResult(lines, rotation)
    return None


def _detect_rotation_and_script(image: Image.Image) -> tuple[int, str]:
    """Return the counterclockwise rotation that makes `image` upright, and its script. The default is (0, "")."""
    report = _run_tesseract("-", "-", "--psm", "0", "-c", "min_characters_to_try=10", stdin=_encode_pgm(image))
    match = re.search(r"Rotate: (?P<clockwise_degrees>\d+).*Script: (?P<script>\w+)", report, re.DOTALL)
    if match is None:
        return 0, ""
    return -int(match["clockwise_degrees"]) % 360, match["script"]


def _recognize_upright_lines(image: Image.Image, language_codes: list[str]) -> list[TextSpan]:
    language_codes = language_codes[:_MAX_LANGUAGES]
    if _ENGLISH in list_languages():
        language_codes.append(_ENGLISH)

    start_time = time.perf_counter()
    language_option = "+".join(language_codes)
    tsv = _run_tesseract("-", "-", "-l", language_option, "-c", "tessedit_create_tsv=1", stdin=_encode_pgm(image))
    words = _parse_tsv(tsv)
    logger.debug("Tesseract recognized %d words in %.3f s.", len(words), time.perf_counter() - start_time)

    if not words or fmean(word.confidence for word in words) < _MIN_MEAN_CONFIDENCE:
        return []
    return [_join_words(list(line_words), image.size) for _, line_words in groupby(words, lambda word: word.line_key)]


def _parse_tsv(tsv: str) -> list[_TsvWord]:
    words = []
    for row in tsv.splitlines()[1:]:  # the first row is the header
        cells = row.split("\t")
        if len(cells) != _TSV_COLUMN_COUNT:
            continue

        _level, _page, block, paragraph, line, _word_number, *geometry, confidence, text = cells
        if text.strip():
            words.append(_TsvWord((block, paragraph, line), tuple(map(float, geometry)), float(confidence), text))
    return words


def _join_words(words: Sequence[_TsvWord], image_size: tuple[int, int]) -> TextSpan:
    """Join the words of one line, and compute their bounding box."""
    geometries = np.array([word.geometry for word in words])
    origins = geometries[:, :2] / image_size
    sizes = geometries[:, 2:] / image_size
    left, top = origins.min(axis=0).tolist()
    right, bottom = (origins + sizes).max(axis=0).tolist()
    return TextSpan(" ".join(word.text for word in words), (left, top, right, bottom))


def _encode_pgm(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.convert("L").save(buffer, "PPM")
    return buffer.getvalue()


def _run_tesseract(*arguments: str, stdin: bytes = b"") -> str:
    """Return Tesseract's standard output, which is empty if it is not installed, fails or times out."""
    executable = shutil.which("tesseract")
    if not executable:
        return ""

    # Its OpenMP threads busy-wait, which makes it many times slower on a loaded machine.
    environment = os.environ | {"OMP_THREAD_LIMIT": "1"}
    command = [executable, *arguments]
    try:
        process = subprocess.run(command, input=stdin, capture_output=True, timeout=_TIMEOUT_SECONDS, env=environment)
    except OSError, subprocess.TimeoutExpired:
        return ""

    # The empty output of a killed process must not be stored as the page's text.
    if process.returncode < 0 and not has_faulted(process.returncode):
        raise build_transient_error("Tesseract was killed, or ran out of memory.")
    return process.stdout.decode(errors="replace")
