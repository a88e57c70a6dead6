"""Distinguishes a sentence that ends in a file name or URL from a file name that contains spaces."""

import re

_MAX_NAME_LENGTH = 255  # of one path component, on common file systems
_MAX_PATH_LENGTH = 4096
_MAX_NAME_WORDS = 24
_URL_SCHEME = re.compile(r"[a-z][a-z0-9+.-]{0,15}://", re.IGNORECASE)
# The last word is an absolute or explicitly relative path, a URL without a scheme, or a bare extension.
_TRAILING_REFERENCE = re.compile(
    r"\s(?:(?:~|\.{1,2})?/|[a-z]:[\\/]|\\\\|(?:[\w-]+\.)+[a-z]{2,}/)\S+\Z|[a-z]\s\*?\.\w+\Z", re.IGNORECASE
)
_SENTENCE_BOUNDARY = re.compile(r"[a-z]{5}[.!?] [A-Z][a-z]+ [a-z]|。")
# An English clause has a finite verb or an imperative, and its file name follows a word that introduces it.
_CLAUSE_VERB = re.compile(
    r"\A(?:Please|See|Download|Open|Read|Refer|Check|Click|Find|Use|Save|Send|Print|Upload|Fill|Look)\s"
    r"|\s(?:is|are|was|were|has|have|can|will|must|should|please|see|attached|saved|sent)\s"
)
_INTRODUCED_NAME = re.compile(
    r"(?:\A|\s)(?:at|in|as|to|from|under|see|is|file|attached|attachment|called|named):?\s\S+\Z", re.IGNORECASE
)
_QUESTION_TITLE = re.compile(r"(?:how|what|why|when|where|who)\s", re.IGNORECASE)


def is_sentence(text: str) -> bool:
    """Return whether one line of text that ends in a file extension is prose. The file system is never consulted."""
    if len(text) > _MAX_PATH_LENGTH or len(text.split()) > _MAX_NAME_WORDS:
        return True

    scheme_match = _URL_SCHEME.search(text)
    if scheme_match:
        return scheme_match.start() > 0 or _is_clause(text)

    base_name = re.split(r"[/\\]", text)[-1]
    if len(base_name) > _MAX_NAME_LENGTH:
        return True
    if _TRAILING_REFERENCE.search(text) or _SENTENCE_BOUNDARY.search(text):
        return True
    return _is_clause(text)


def _is_clause(text: str) -> bool:
    if _QUESTION_TITLE.match(text):
        return False
    return bool(_CLAUSE_VERB.search(text) and _INTRODUCED_NAME.search(text))
