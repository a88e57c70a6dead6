"""Normalizes and compares file system paths."""

import os
from collections.abc import Iterable


def resolve_parent(path: str) -> str:
    """Return the absolute `path`, with every link resolved except its last component."""
    parent, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or below it. Both must be absolute and normalized."""
    return path == directory or path.startswith(as_prefix(directory))


def is_within_any(path: str, directories: Iterable[str]) -> bool:
    """Return whether `path` is one of `directories`, or below one."""
    return any(is_within(path, directory) for directory in directories)


def as_prefix(directory: str) -> str:
    """Return `directory` with one trailing separator. A scan calls it for each file, and `os.path.join` is slow."""
    return directory.rstrip(os.sep) + os.sep
