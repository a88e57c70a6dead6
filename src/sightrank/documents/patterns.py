"""Parses and matches the patterns of `include` and `exclude`: .gitignore syntax, or paths as a shell completes them."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.paths import is_within, resolve_parent
from sightrank.errors import InputError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

type Patterns = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# pathspec's expressions backtrack in O(len(path) ** wildcard_count) steps, and a client may send a pattern.
_MAX_WILDCARDS = 5
_WILDCARD = re.compile(r"\*+")
_SPECIAL_CHARACTER = re.compile(r"[][*?\\ ]")


def parse_patterns(option: str, patterns: Patterns | None) -> tuple[str, ...]:
    """Validate `patterns`, and return them as strings.

    Raises:
        InputError: A pattern is invalid. The message names `option`.
    """
    if not patterns:
        return ()
    if isinstance(patterns, str | os.PathLike):
        patterns = [patterns]

    try:
        lines = tuple(os.fspath(pattern) for pattern in patterns)
        for line in lines:
            _check_wildcard_count(line)
        _compile_lines(lines)
    except (ValueError, TypeError, re.error) as error:
        raise InputError(f"{option} takes patterns as in .gitignore: {str(error).rstrip('.')}.") from error
    return lines


def _check_wildcard_count(pattern: str) -> None:
    wildcard_count = len(_WILDCARD.findall(pattern))
    if wildcard_count > _MAX_WILDCARDS:
        raise ValueError(f"a pattern has {wildcard_count} wildcards; the limit is {_MAX_WILDCARDS}")


def _compile_lines(lines: Iterable[str]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(lines)


def _rebase_pattern(
    pattern: str, base_directories: Sequence[str], working_directory: str, resolve_links: bool
) -> list[str]:
    """Return `pattern` and, if it is a path into one of `base_directories`, its forms relative to that directory."""
    glob = pattern.removeprefix("!").replace(os.sep, "/")
    if "/" not in glob.strip("/") or "\0" in glob:
        return [pattern]

    absolute_path = os.path.abspath(os.path.join(working_directory, os.path.expanduser(glob)))
    paths = [absolute_path]
    if resolve_links:
        paths.append(resolve_parent(absolute_path))

    rebased_globs = []
    if glob.startswith("./"):
        rebased_globs.append(glob.removeprefix("."))
    for path in paths:
        for base_directory in base_directories:
            rebased_globs += _build_relative_globs(path, base_directory, is_directory=glob.endswith("/"))

    negation = "!" if pattern.startswith("!") else ""
    rebased_patterns = [negation + rebased_glob for rebased_glob in dict.fromkeys(rebased_globs)]
    return [pattern, *rebased_patterns]


def _build_relative_globs(path: str, base_directory: str, *, is_directory: bool) -> list[str]:
    """Return the globs, anchored to `base_directory`, that select the absolute `path`."""
    if is_within(base_directory, path):
        return ["*"]
    if not is_within(path, base_directory):
        return []

    glob = "/" + os.path.relpath(path, base_directory).replace(os.sep, "/")
    if is_directory:
        glob += "/"
    literal_glob = _SPECIAL_CHARACTER.sub(r"\\\g<0>", glob)  # a file name may contain brackets
    return [glob, literal_glob]


class PatternMatcher:
    """A matcher for paths that are relative to one directory. It records which patterns have matched.

    Args:
        patterns: The result of `parse_patterns`.
        base_directories: The absolute spellings of that directory.
        working_directory: The base of a pattern that is a relative path. The default is this process's.
        resolve_links: Whether links in a pattern's path are resolved, which reads the file system.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        base_directories: Sequence[str] = (),
        working_directory: str = "",
        *,
        resolve_links: bool = False,
    ) -> None:
        lines = []
        self._unmatched_specs: dict[str, GitIgnoreSpec] = {}
        for pattern in patterns:
            rebased_lines = _rebase_pattern(pattern, base_directories, working_directory, resolve_links)
            lines += rebased_lines
            self._unmatched_specs[pattern] = _compile_lines(line.removeprefix("!") for line in rebased_lines)

        self._spec = _compile_lines(lines) if lines else None
        self.has_patterns = bool(patterns)
        self.has_negation = any(pattern.startswith("!") for pattern in patterns)

    @property
    def unmatched_patterns(self) -> list[str]:
        """The patterns that have matched no path so far."""
        return list(self._unmatched_specs)

    def match_path(self, relative_path: str) -> bool:
        """Return whether the patterns select `relative_path`, which ends with "/" if it is a directory."""
        if self._spec is None:
            return False
        for pattern, spec in list(self._unmatched_specs.items()):
            if spec.match_file(relative_path):
                self._unmatched_specs.pop(pattern, None)
        return self._spec.match_file(relative_path)


def describe_unmatched_patterns(option: str, matchers: Sequence[PatternMatcher]) -> list[Diagnostic]:
    """Return a diagnostic for each pattern of `option` that none of `matchers`, which share them, has matched."""
    if not matchers:
        return []

    diagnostics = []
    for pattern in matchers[0].unmatched_patterns:
        if all(pattern in matcher.unmatched_patterns for matcher in matchers):
            message = f"The {option} pattern {pattern!r} matches nothing that would be searched."
            diagnostics.append(Diagnostic(DiagnosticCode.UNMATCHED_PATTERN, message))
    return diagnostics
