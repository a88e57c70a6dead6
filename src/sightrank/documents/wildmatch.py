"""Translates a glob in git's wildmatch syntax to a regular expression that matches in polynomial time.

A direct translation backtracks over every combination of wildcards, in O(len(path) ** wildcard_count) steps. Here, the
fixed-length fragment between two wildcards is an atomic group that commits to its first occurrence, as in
`fnmatch.translate`. That loses no match, because the next wildcard covers whatever a later occurrence would skip. The
same holds for the run of segments between two `**`.
"""

import re
from collections.abc import Iterable

NO_MATCH = "(?!)"

_SEPARATORS = ("/", r"\/")
_TOKEN = re.compile(
    r"""
    \*+
    | \\.
    | \[ [!^]?+ \]?+ (?: \[:\w+:\] | \\. | [^\]\\] )*+ \]  # a bracket expression, whose first member may be "]"
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_BRACKET_MEMBER = re.compile(r"\[:(?P<class_name>\w+):\]|\\?(?P<first>.)(?:-\\?(?P<last>.))?", re.DOTALL)
_POSIX_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


class _InvalidGlobError(ValueError):
    pass


def translate_glob(glob: str) -> str:
    """Translate `glob` to an expression without capturing groups, for `fullmatch` with `re.DOTALL` on a relative path.

    As in git, an invalid `glob` matches nothing.
    """
    segments = _split_segments(_TOKEN.findall(glob))
    if _is_globstar(segments[-1]):  # a trailing `**` matches everything inside a directory, but not the directory
        segments.append(["*"])
    try:
        return _translate_segments(segments)
    except _InvalidGlobError:
        return NO_MATCH


def _split_segments(tokens: Iterable[str]) -> list[list[str]]:
    segments: list[list[str]] = [[]]
    for token in tokens:
        if token in _SEPARATORS:
            segments.append([])
        else:
            segments[-1].append(token)
    return segments


def _is_globstar(segment: list[str]) -> bool:
    return len(segment) == 1 and segment[0].startswith("**")


def _translate_segments(segments: list[list[str]]) -> str:
    fragments = [""]  # split at each `**`
    for segment in segments[:-1]:
        if _is_globstar(segment):
            fragments.append("")
        else:
            fragments[-1] += _translate_segment(segment) + "/"
    fragments[-1] += _translate_segment(segments[-1])
    return _join_fragments(fragments, lazy_wildcard="(?:.*?/)??", greedy_wildcard="(?:.*/)?")


def _translate_segment(tokens: list[str]) -> str:
    fragments = [""]  # split at each `*`
    for token in tokens:
        if token.startswith("*"):
            fragments.append("")
        else:
            fragments[-1] += _translate_character(token)
    return _join_fragments(fragments, lazy_wildcard="[^/]*?", greedy_wildcard="[^/]*")


def _join_fragments(fragments: list[str], lazy_wildcard: str, greedy_wildcard: str) -> str:
    """Join `fragments` with a wildcard between each two. Only the last wildcard can backtrack."""
    if len(fragments) == 1:
        return fragments[0]
    first_fragment, *inner_fragments, last_fragment = fragments
    atomic_groups = "".join(f"(?>{lazy_wildcard}{fragment})" for fragment in inner_fragments)
    return first_fragment + atomic_groups + greedy_wildcard + last_fragment


def _translate_character(token: str) -> str:
    """Translate a token that matches exactly one character."""
    if token in ("[", "\\"):
        raise _InvalidGlobError(f"{token!r} starts an unterminated token")
    if token == "?":
        return "[^/]"
    if token.startswith("["):
        return _translate_bracket_expression(token[1:-1])
    return re.escape(token.removeprefix("\\"))


def _translate_bracket_expression(members: str) -> str:
    negation = ""
    if members.startswith(("!", "^")):
        negation = "^"
        members = members[1:]
    character_set = "".join(map(_translate_bracket_member, _BRACKET_MEMBER.finditer(members)))
    return f"(?!/)[{negation}{character_set}]"


def _translate_bracket_member(member: re.Match[str]) -> str:
    class_name = member["class_name"]
    if class_name is not None:
        if class_name not in _POSIX_CLASSES:
            raise _InvalidGlobError(f"{class_name!r} is not a POSIX character class")
        return _POSIX_CLASSES[class_name]

    first = member["first"]
    last = member["last"]
    if last is None or last < first:  # in git, a reversed range matches its first character
        return re.escape(first)
    return f"{re.escape(first)}-{re.escape(last)}"
