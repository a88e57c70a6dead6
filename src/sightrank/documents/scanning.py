"""Lists the files at or below some paths that an access policy allows."""

import logging
import os
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sightrank.diagnostics import Diagnostic, DiagnosticCode, describe_skipped_file
from sightrank.documents.access import AccessPolicy, Denial, FileFilter, Paths, Root
from sightrank.documents.formats import find_format, get_suffix
from sightrank.documents.paths import as_prefix
from sightrank.documents.source import Source, get_file_state
from sightrank.errors import InputError

_MAX_LISTED_EXTENSIONS = 8

logger = logging.getLogger(__name__)


class DiscoveredFile(NamedTuple):
    """A file that a scan listed, or that a client uploaded.

    Attributes:
        path: The path for display, which starts with the root as the user wrote it.
        location: The absolute path, with every link resolved except its last component. It is the key in the index.
        real_path: The absolute path, with every link resolved.
        name: The path relative to the root's parent, so it starts with the root's base name.
        data: The bytes of a file that exists only in memory.
        ordinal: Its number, from 1, among the in-memory files that have the same `path`.
    """

    path: str
    location: str
    real_path: str
    name: str
    data: bytes = b""
    ordinal: int = 1

    @property
    def relative_path(self) -> str:
        """The path relative to the root, or the base name if the root is this file."""
        return self.name.partition(os.sep)[2] or self.name

    def to_source(self, name: str | None = None, digest: str | None = None) -> Source:
        """Return the file as a `Source`. `name` replaces `path` in messages, and `digest` is its known hash."""
        origin = self.data or Path(self.real_path)
        return Source(origin, name or self.path, digest)


@dataclass
class Scan:
    """The result of `scan_paths`.

    Attributes:
        policy: The roots, and the rules that selected the files.
        files: The files, one for each real path.
        diagnostics: What was skipped, and why.
        file_states: The `get_file_state` of each root, directory and ignore file, from before it was read.
    """

    policy: AccessPolicy
    files: list[DiscoveredFile] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    file_states: dict[str, str] = field(default_factory=dict)


def scan_paths(paths: Paths, file_filter: FileFilter | None = None) -> Scan:
    """List the named files, and those of a known format below the named directories.

    Args:
        paths: A file or directory, or several.
        file_filter: Narrows the scan. By default, only hidden files and those that git ignores are skipped.

    Returns:
        The files, with a diagnostic for each kind of skipped path.

    Raises:
        InputError: One of `paths` doesn't exist.
    """
    start_time = time.perf_counter()
    policy = AccessPolicy(paths, file_filter or FileFilter())
    scanner = _Scanner(policy)
    for root in policy.roots:
        scanner.add_root(root)

    scan = scanner.finish_scan()
    logger.debug("Scanned %d files in %.3f s.", len(scan.files), time.perf_counter() - start_time)
    return scan


def scan_dataset(paths: Paths) -> Scan:
    """Run `scan_paths` without git's ignore rules, which often cover evaluation and training data for its size."""
    return scan_paths(paths, FileFilter(use_gitignore=False))


class _Scanner:
    """The state of one scan."""

    def __init__(self, policy: AccessPolicy) -> None:
        self._scan = Scan(policy)
        self._policy = policy
        self._files_by_real_path: dict[str, DiscoveredFile] = {}
        self._unsupported_files: set[str] = set()
        self._ignored_files: set[str] = set()
        self._ignored_directories: set[str] = set()
        self._link_denials: Counter[Denial] = Counter()

    def add_root(self, root: Root) -> None:
        """Add the files at or below `root`."""
        if not os.path.exists(root.path):
            raise InputError(f"{root.path} doesn't exist.")
        self._scan.file_states[root.path] = get_file_state(root.path)
        if root.is_directory:
            self._add_directory_root(root)
        else:
            self._add_file_root(root)

    def _add_file_root(self, root: Root) -> None:
        real_path = os.path.realpath(root.location)
        if self._policy.get_denial(root.location, real_path) is None:
            file = DiscoveredFile(root.path, root.location, real_path, os.path.basename(root.location))
            self._files_by_real_path.setdefault(real_path, file)

    def _add_directory_root(self, root: Root) -> None:
        """Traverse `root` depth first, with a directory's files before its subdirectories."""
        pending_directories = [root.location]
        while pending_directories:
            subdirectories = self._add_entries(root, pending_directories.pop())
            pending_directories += reversed(subdirectories)

    def _add_entries(self, root: Root, directory: str) -> list[str]:
        """Add the files of `directory`, and return the subdirectories to enter."""
        relative_prefix = as_prefix(directory).removeprefix(as_prefix(root.location))
        path_prefix = relative_prefix if root.path == "." else os.path.join(root.path, relative_prefix)
        name_prefix = os.path.join(os.path.basename(root.location), relative_prefix)

        subdirectories = []
        for entry in self._list_entries(directory, display_path=path_prefix or root.path):
            is_link = entry.is_symlink() or entry.is_junction()
            is_directory = os.path.isdir(entry.path) if is_link else entry.is_dir()  # a link may be circular
            if is_link and is_directory:
                continue

            denial = self._policy.get_entry_denial(root, directory, entry.name, is_directory=is_directory)
            if denial is Denial.IGNORED:
                ignored_paths = self._ignored_directories if is_directory else self._ignored_files
                ignored_paths.add(entry.path)
            if denial is not None:
                continue

            if is_directory:
                subdirectories.append(entry.path)
            else:
                real_path = os.path.realpath(entry.path) if is_link else entry.path
                file = DiscoveredFile(path_prefix + entry.name, entry.path, real_path, name_prefix + entry.name)
                self._add_file(root, file)
        return subdirectories

    def _list_entries(self, directory: str, display_path: str) -> list[os.DirEntry[str]]:
        """Return the entries of `directory` by name. If it is unreadable, record a diagnostic and return none."""
        self._scan.file_states[directory] = get_file_state(directory)
        try:
            with os.scandir(directory) as entries:
                return sorted(entries, key=lambda entry: entry.name)
        except OSError as error:
            self._scan.diagnostics.append(describe_skipped_file(f"{display_path} can't be read: {error.strerror}."))
            return []

    def _add_file(self, root: Root, file: DiscoveredFile) -> None:
        if not find_format(file.name):
            self._unsupported_files.add(file.real_path)
        elif file.real_path == file.location:
            self._files_by_real_path[file.real_path] = file  # a regular file replaces any link to it
        else:
            self._add_link(root, file)

    def _add_link(self, root: Root, file: DiscoveredFile) -> None:
        denial = self._policy.get_target_denial(root, file.real_path)
        if denial is None:
            self._files_by_real_path.setdefault(file.real_path, file)
        else:
            self._link_denials[denial] += 1

    def finish_scan(self) -> Scan:
        """Return the scan, with the diagnostics that summarize all roots."""
        scan = self._scan
        scan.files = list(self._files_by_real_path.values())
        scan.file_states |= self._policy.gitignore.file_states

        scan.diagnostics += self._policy.describe_unmatched_patterns()
        scan.diagnostics += self._policy.gitignore.diagnostics
        messages = self._describe_unsupported_files() + self._describe_ignored_paths() + self._describe_denied_links()
        scan.diagnostics += [Diagnostic(DiagnosticCode.SKIPPED_FILE, message) for message in messages]
        return scan

    def _describe_unsupported_files(self) -> list[str]:
        paths = self._unsupported_files - self._files_by_real_path.keys()
        if not paths:
            return []

        extension_counts = Counter(get_suffix(path) or "without an extension" for path in sorted(paths))
        top_extensions = extension_counts.most_common(_MAX_LISTED_EXTENSIONS)
        descriptions = [f"{count:,} {extension}" for extension, count in top_extensions]
        if len(extension_counts) > _MAX_LISTED_EXTENSIONS:
            descriptions.append("…")
        subject = _format_count(len(paths), "file of another type", "files of other types")
        return [f"Passed over {subject}: {', '.join(descriptions)}."]

    def _describe_ignored_paths(self) -> list[str]:
        subjects = []
        if self._ignored_files:
            subjects.append(_format_count(len(self._ignored_files), "file", "files"))
        if self._ignored_directories:
            subjects.append(_format_count(len(self._ignored_directories), "directory", "directories"))
        if not subjects:
            return []
        return [f"Skipped {' and '.join(subjects)} that git ignores (.gitignore). --no-ignore turns that off."]

    def _describe_denied_links(self) -> list[str]:
        messages = []
        outside_count = self._link_denials[Denial.OUTSIDE]
        if outside_count:
            messages.append(f"Skipped {outside_count:,} links that lead out of the served directories.")

        other_count = self._link_denials.total() - outside_count
        if other_count:
            subject = _format_count(other_count, "link whose target is", "links whose targets are")
            messages.append(f"Skipped {subject} hidden, excluded or ignored by git.")
        return messages


def _format_count(count: int, singular: str, plural: str) -> str:
    noun = singular if count == 1 else plural
    return f"{count:,} {noun}"
