"""Records which paths running searches and servers are using, in all processes that share a cache directory."""

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from sightrank._util.disk import write_atomically
from sightrank.documents.access import AccessPolicy, FileFilter

_DIRECTORY_NAME = "readers"  # in the cache directory


@dataclass(frozen=True)
class Lease:
    """A running search's or server's claim on some paths. No other process's filter removes them from the index."""

    paths: Sequence[str]
    file_filter: FileFilter
    is_server: bool = False
    process_id: int = field(default_factory=os.getpid)

    def build_policy(self) -> AccessPolicy:
        """Build the policy that allows exactly the leased files."""
        return AccessPolicy(self.paths, self.file_filter)

    def to_json(self) -> str:
        """Serialize the lease with absolute paths, so that it means the same in another process."""
        record = {
            "paths": [str(Path(path).absolute()) for path in self.paths],
            "filter": self.file_filter.to_dict(),
            "is_server": self.is_server,
            "process_id": self.process_id,
        }
        return json.dumps(record)

    @classmethod
    def from_json(cls, text: str) -> Lease:
        """Parse the result of `to_json`."""
        record = json.loads(text)
        return cls(
            paths=record["paths"],
            file_filter=FileFilter.from_dict(record["filter"]),
            is_server=record["is_server"],
            process_id=record["process_id"],
        )


class LeaseFile:
    """A lease's JSON file, and a lock beside it that the operating system releases if the process is killed.

    If `directory` is None, the methods do nothing.
    """

    def __init__(self, directory: Path | None, lease: Lease) -> None:
        self._lease = lease
        self._path: Path | None = None
        self._lock: FileLock | None = None
        if directory is not None:
            self._path = directory / f"{uuid.uuid4().hex}.json"
            self._lock = _build_lock(self._path)

    def write(self) -> None:
        """Write the file unless it exists. A read-only cache directory is no error, so that a search still runs."""
        if self._path is None or self._lock is None or os.path.exists(self._path):
            return
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.release(force=True)  # the lock file may have been deleted too
            self._lock.acquire()
            write_atomically(self._path, self._lease.to_json().encode())

    def remove(self) -> None:
        """Remove the file and release its lock."""
        if self._path is not None and self._lock is not None:
            _remove_lease_files(self._path, self._lock)


class LeaseRegistry:
    """The leases of all processes that use `cache_directory`. Without one, only those registered with this object."""

    def __init__(self, cache_directory: Path | None) -> None:
        self._directory = None if cache_directory is None else cache_directory / _DIRECTORY_NAME
        self._local_leases: list[Lease] = []

    @contextmanager
    def register(self, lease: Lease) -> Iterator[LeaseFile]:
        """Hold `lease` for the duration of the block."""
        lease_file = LeaseFile(self._directory, lease)
        self._local_leases.append(lease)
        try:
            lease_file.write()
            yield lease_file
        finally:
            self._local_leases.remove(lease)
            lease_file.remove()

    def list_leases(self) -> list[Lease]:
        """Return the active leases, possibly with duplicates, and remove the files of terminated processes."""
        leases = list(self._local_leases)
        if self._directory is None:
            return leases

        for path in self._directory.glob("*.json"):
            lock = _build_lock(path)
            with suppress(OSError):
                try:
                    lock.acquire(blocking=False)
                except Timeout:
                    leases.append(Lease.from_json(path.read_text()))
                else:
                    _remove_lease_files(path, lock)
        return leases


def _build_lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), mode=0o600, thread_local=False)


def _remove_lease_files(path: Path, lock: FileLock) -> None:
    with suppress(OSError):
        path.unlink()
    lock.release(force=True)
    with suppress(OSError):
        os.unlink(lock.lock_file)
