"""The exit codes, and the check on writes to standard output."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum
from typing import Any, TextIO, cast

from sightrank.errors import StorageError


class ExitCode(IntEnum):
    """The exit codes other than 0."""

    FAILURE = 1
    BAD_INPUT = 2
    PARTIAL_FAILURE = 3


@contextmanager
def check_stdout() -> Iterator[None]:
    """Turn a failure to write standard output inside the block into a `StorageError`."""
    with redirect_stdout(cast(TextIO, _CheckedStream(sys.stdout))):
        try:
            yield
        finally:
            sys.stdout.flush()


class _CheckedStream:
    """Wraps standard output, so that its failures differ from any other `OSError`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call_checked(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call_checked(self._stream.flush)

    def _call_checked(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            # Otherwise Python flushes the buffer again at exit, and prints a second error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if isinstance(error, BrokenPipeError):  # as under `| head`, where a message would be noise
                sys.exit(ExitCode.FAILURE)
            raise StorageError(f"Standard output can't be written: {error.strerror}.") from error
