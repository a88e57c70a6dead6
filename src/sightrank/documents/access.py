"""Decides whether a path may be read. The directory scan, the index, HTTP and MCP share this policy."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from sightrank._util.disk import StrPath
from sightrank.diagnostics import Diagnostic
from sightrank.documents.gitignore import GitIgnore
from sightrank.documents.paths import as_prefix, is_within, resolve_parent
from sightrank.documents.patterns import PatternMatcher, Patterns, describe_unmatched_patterns, parse_patterns

type Paths = StrPath | Iterable[StrPath]

# Dot files, and the thumbnails, recycle bins and lock files of operating systems, network drives and Office.
_HIDDEN_NAME = re.compile(
    r"\..*|~\$.*|@eaDir|@tmp|[@#$]recycle(\.bin)?|recycle[rd]|[#~]snapshot|@Recently-Snapshot|@__thumb|__MACOSX"
    r"|System Volume Information|lost\+found|Network Trash Folder|Temporary Items|DfsrPrivate|found\.\d{3}"
    r"|node_modules|__pycache__|e?h?Thumbs\.db|desktop\.ini",
    re.IGNORECASE | re.DOTALL,
)


def is_hidden(name: str) -> bool:
    """Return whether `name`, one path component, is that of a hidden or system file or directory."""
    return name not in (".", "..") and bool(_HIDDEN_NAME.fullmatch(name))


def expand_paths(paths: Paths) -> list[str]:
    """Convert one path or several to a list of strings, with `~` expanded."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    return [os.path.expanduser(Path(path)) for path in paths]


class Denial(Enum):
    """The reason why a path may not be read."""

    HIDDEN = auto()
    EXCLUDED = auto()
    IGNORED = auto()  # by git
    NOT_INCLUDED = auto()
    OUTSIDE = auto()  # of every root


class FileFilter:
    """The options that select files.

    Args:
        include: Patterns. If there are any, only files that match one are read.
        exclude: Patterns. Files that match one are not read.
        use_gitignore: Whether files that git ignores are skipped.
        is_confined: Whether a link's target must also be inside the paths and match `include`, as on a server.
        working_directory: The base of a pattern that is a relative path. The default is this process's.

    Raises:
        InputError: A pattern is invalid.
    """

    def __init__(
        self,
        include: Patterns | None = None,
        exclude: Patterns | None = None,
        *,
        use_gitignore: bool = True,
        is_confined: bool = False,
        working_directory: str = "",
    ) -> None:
        self.include = parse_patterns("include", include)
        self.exclude = parse_patterns("exclude", exclude)
        self.use_gitignore = use_gitignore
        self.is_confined = is_confined
        self.working_directory = working_directory

    @property
    def has_patterns(self) -> bool:
        return bool(self.include or self.exclude)

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor's arguments, such that they mean the same in another process."""
        return {
            "include": self.include,
            "exclude": self.exclude,
            "use_gitignore": self.use_gitignore,
            "is_confined": self.is_confined,
            "working_directory": os.path.abspath(self.working_directory),
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> FileFilter:
        """Rebuild a filter from the result of `to_dict`."""
        return cls(
            include=record["include"],
            exclude=record["exclude"],
            use_gitignore=record["use_gitignore"],
            is_confined=record["is_confined"],
            working_directory=record["working_directory"],
        )


@dataclass(frozen=True)
class Root:
    """A file or directory that the user named. The rules for hidden and ignored files apply only below it.

    Attributes:
        path: The path as the user wrote it.
        location: The absolute path. Every link is resolved, except a last component that links to a file.
        is_directory: Whether it is a directory, or a link to one.
        base_directory: The directory that patterns are relative to: `location`, or a file's parent.
        include: The matcher of the filter's `include`.
        exclude: The matcher of the filter's `exclude`.
    """

    path: str
    location: str
    is_directory: bool
    base_directory: str
    include: PatternMatcher
    exclude: PatternMatcher


class AccessPolicy:
    """The access rules at or below some roots. An instance caches its reads, so it serves one scan or request.

    Args:
        paths: The roots.
        file_filter: The patterns and options that apply at or below each root.
        is_trusted: False for a client's patterns, which must not make the server read the file system.
    """

    def __init__(self, paths: Paths, file_filter: FileFilter, *, is_trusted: bool = True) -> None:
        self.file_filter = file_filter
        self.roots = [_build_root(path, file_filter, is_trusted) for path in expand_paths(paths)]
        self.gitignore = GitIgnore()
        self._directory_denials: dict[tuple[str, str], Denial | None] = {}

        self._directory_roots: list[Root] = []
        self._file_roots_by_location: dict[str, list[Root]] = {}
        for root in self.roots:
            if root.is_directory:
                self._directory_roots.append(root)
            else:
                self._file_roots_by_location.setdefault(root.location, []).append(root)

    def get_denial(self, location: str, target: str) -> Denial | None:
        """Return why a file may not be read, or None if it may.

        Args:
            location: The file's absolute path, from `resolve_parent`.
            target: Its real path, which differs from `location` if it is a link.
        """
        denial: Denial | None = Denial.OUTSIDE
        for root in self._find_roots(location):
            denial = self._get_path_denial(root, location)
            if denial is None and target != location:
                denial = self.get_target_denial(root, target)
            if denial is None:
                break
        return denial

    def get_entry_denial(self, root: Root, directory: str, name: str, *, is_directory: bool) -> Denial | None:
        """Return the denial of the entry `name` of `directory`, which is at or below `root` and is allowed."""
        path = as_prefix(directory) + name
        pattern_denial = None
        if self.file_filter.has_patterns:
            relative_path = path.removeprefix(as_prefix(root.base_directory))
            pattern_denial = _get_pattern_denial(root, relative_path, is_directory)
        if pattern_denial is Denial.EXCLUDED or not root.is_directory:
            return pattern_denial

        if is_hidden(name):
            return Denial.HIDDEN
        if self.file_filter.use_gitignore and self.gitignore.is_ignored(directory, path, is_directory):
            return Denial.IGNORED
        return pattern_denial

    def get_target_denial(self, root: Root, target: str) -> Denial | None:
        """Return the denial of `target`, the real path of an allowed link at or below `root`."""
        denials = [self._get_path_denial(target_root, target) for target_root in self._find_roots(target)]
        if denials:
            denial = None if None in denials else denials[0]
        elif not root.is_directory:
            denial = None  # the user named this link
        elif self.file_filter.is_confined:
            denial = Denial.OUTSIDE
        else:
            denial = self._get_outside_denial(root, target)

        if denial is Denial.NOT_INCLUDED and not self.file_filter.is_confined:
            return None
        return denial

    def describe_unmatched_patterns(self) -> list[Diagnostic]:
        """Return a diagnostic for each pattern that has matched no path so far."""
        include_diagnostics = describe_unmatched_patterns("include", [root.include for root in self.roots])
        exclude_diagnostics = describe_unmatched_patterns("exclude", [root.exclude for root in self.roots])
        return include_diagnostics + exclude_diagnostics

    def _find_roots(self, path: str) -> list[Root]:
        file_roots = self._file_roots_by_location.get(path, [])
        directory_roots = [root for root in self._directory_roots if is_within(path, root.location)]
        return file_roots + directory_roots

    def _get_path_denial(self, root: Root, path: str) -> Denial | None:
        """Return the denial of a file at or below `root`, without following it if it is a link."""
        directory, name = os.path.split(path)
        directory_denial = self._get_directory_denial(root, directory)
        if directory_denial is not None:
            return directory_denial
        return self.get_entry_denial(root, directory, name, is_directory=False)

    def _get_directory_denial(self, root: Root, directory: str) -> Denial | None:
        key = (root.path, directory)
        if key not in self._directory_denials:
            self._directory_denials[key] = self._compute_directory_denial(root, directory)
        return self._directory_denials[key]

    def _compute_directory_denial(self, root: Root, directory: str) -> Denial | None:
        """Return the first denial among the components from `root` down to `directory`."""
        parent = root.base_directory
        root_depth = len(Path(parent).parts)
        for name in Path(directory).parts[root_depth:]:
            denial = self.get_entry_denial(root, parent, name, is_directory=True)
            if denial is not None:
                return denial
            parent = os.path.join(parent, name)
        return None

    def _get_outside_denial(self, root: Root, target: str) -> Denial | None:
        """Return the denial of a `target` outside every root, from the components below its ancestor with `root`."""
        ancestor = Path(target).parent
        names = [os.path.basename(target)]
        while not is_within(root.location, str(ancestor)) and ancestor != ancestor.parent:
            names.insert(0, ancestor.name)
            ancestor = ancestor.parent

        # Patterns that are anchored to the root don't match after "..".
        if root.exclude.match_path("/".join(["..", *names])):
            return Denial.EXCLUDED

        ancestor_root = Root(
            path=str(ancestor),
            location=str(ancestor),
            is_directory=True,
            base_directory=str(ancestor),
            include=PatternMatcher(()),
            exclude=PatternMatcher(()),
        )
        return self._get_path_denial(ancestor_root, target)


def _build_root(path: str, file_filter: FileFilter, is_trusted: bool) -> Root:
    is_directory = os.path.isdir(path)
    if is_directory:
        location = os.path.realpath(path)
        base_directory = location
        unresolved_directory = os.path.abspath(path)
    else:
        location = resolve_parent(path)
        base_directory = os.path.dirname(location)
        unresolved_directory = os.path.abspath(os.path.dirname(path))

    spellings = [base_directory, unresolved_directory]
    include = PatternMatcher(file_filter.include, spellings, file_filter.working_directory, resolve_links=is_trusted)
    exclude = PatternMatcher(file_filter.exclude, spellings, file_filter.working_directory, resolve_links=is_trusted)
    return Root(path, location, is_directory, base_directory, include, exclude)


def _get_pattern_denial(root: Root, relative_path: str, is_directory: bool) -> Denial | None:
    if is_directory:
        root.include.match_path(f"{relative_path}/")  # records the match, for `describe_unmatched_patterns`
        # A negated pattern may select a file in an excluded directory, so then each file is matched itself.
        is_excluded = root.exclude.match_path(f"{relative_path}/") and not root.exclude.has_negation
        return Denial.EXCLUDED if is_excluded else None
    return get_name_denial(root.include, root.exclude, relative_path)


def get_name_denial(include: PatternMatcher, exclude: PatternMatcher, relative_path: str) -> Denial | None:
    """Return the denial of a file that follows from `include` and `exclude` alone."""
    is_included = include.match_path(relative_path) or not include.has_patterns
    if exclude.match_path(relative_path):
        return Denial.EXCLUDED
    return None if is_included else Denial.NOT_INCLUDED
