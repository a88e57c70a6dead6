"""The SQLite database: connections, transactions, and the translation of its errors."""

import os
import shlex
import sqlite3
import subprocess
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sightrank._util.forks import PerProcess
from sightrank.errors import StorageError
from sightrank.storage import migrations, schema

_RELATIVE_PATH = "index-v1/index.sqlite"  # for every version of the schema
_LOCK_TIMEOUT_SECONDS = 120  # for another process's transaction
_CLEAR_TIMEOUT_SECONDS = 5  # `cache clear` is interactive
_PRIMARY_ERROR_CODE_MASK = 0xFF
_MAX_CAUSE_CHARACTERS = 100
# A damaged schema shows as a missing table or column, and a damaged index as a constraint violation.
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)


class DamagedIndexError(StorageError):
    """The index holds bytes other than those that were written."""


class DatabaseUsage(NamedTuple):
    """The number of "entries" and "bytes" in the two parts of the database."""

    records: dict[str, int]
    units: dict[str, int]  # the bytes are those of everything but the records


class Database:
    """One connection for each process, which its threads share. Without `cache_directory`, it is in memory.

    It uses a rollback journal: a write-ahead log retains deleted text, and doesn't work on a network drive.
    """

    def __init__(self, cache_directory: Path | None) -> None:
        self.cache_directory = None if cache_directory is None else cache_directory.expanduser().absolute()
        self.path = None if self.cache_directory is None else self.cache_directory / _RELATIVE_PATH
        self._lock = PerProcess(threading.RLock)
        self._connections = PerProcess(list[sqlite3.Connection])  # empty, or this process's connection
        self._is_upgraded = False
        self._is_in_use = False

    @property
    def exists(self) -> bool:
        """Whether the file exists. It is always true in memory."""
        return self.path is None or os.path.exists(self.path)

    @contextmanager
    def acquire_connection(self, *, allow_old_version: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield the connection, while holding the process's lock and translating errors.

        Args:
            allow_old_version: Skip the migration, so that a read-only file still opens. It is only for queries on a
                table that is the same in all versions.
        """
        with self._lock():
            is_outermost = not self._is_in_use
            self._is_in_use = True
            try:
                with self.translate_errors():
                    yield self._get_connection(allow_old_version)
            except StorageError:
                if self.path and is_outermost:  # a connection stays bound to its file, even after that is deleted
                    self.close()
                raise
            finally:
                self._is_in_use = not is_outermost

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Run the block in one write transaction. A nested block joins the enclosing transaction."""
        with self.acquire_connection() as connection:
            if connection.in_transaction:
                yield connection
                return
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                yield connection

    def fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        with self.acquire_connection() as connection:
            return connection.execute(query, parameters).fetchall()

    @contextmanager
    def lock_exclusively(self, timeout_seconds: float = _LOCK_TIMEOUT_SECONDS) -> Iterator[sqlite3.Connection]:
        """Yield a connection that excludes other threads and processes, also between its transactions.

        Raises:
            StorageError: Another process held its lock for `timeout_seconds`.
        """
        with self._lock(), self.translate_errors():
            if self.path is None:
                yield self._connections()[0] if self._connections() else self._get_connection(allow_old_version=True)
                self._is_upgraded = False  # the block may have replaced the content
                return

            self.close()
            with closing(self._connect(timeout_seconds)) as connection:
                # Without a valid header or schema, no other process can start a transaction either.
                with suppress(DamagedIndexError), self.translate_errors():
                    connection.executescript("BEGIN EXCLUSIVE; PRAGMA locking_mode = EXCLUSIVE; COMMIT;")
                yield connection

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise SQLite's and the operating system's errors as `StorageError` or `DamagedIndexError`."""
        try:
            yield
        except sqlite3.ProgrammingError:
            raise
        except OSError as error:
            raise StorageError(f"{self.path} can't be written: {error.strerror}.") from error
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            # An error without a code comes from Python, for text that isn't UTF-8.
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & _PRIMARY_ERROR_CODE_MASK
            if code in _DAMAGE_CODES:
                raise self.build_damage_error(str(error)[:_MAX_CAUSE_CHARACTERS]) from error
            if code == sqlite3.SQLITE_BUSY:
                raise StorageError(f"{self.path} is busy: another process holds its lock. Try again later.") from error
            raise StorageError(f"{self.path or 'The index'} can't be written: {error}.") from error

    def build_damage_error(self, cause: str) -> DamagedIndexError:
        """Build an error that names `cause` and the commands that recover from it."""
        if self.cache_directory is None:
            return DamagedIndexError(f"The index in memory is damaged ({cause}).")
        join_arguments = subprocess.list2cmdline if os.name == "nt" else shlex.join
        option = join_arguments(["--cache-dir", str(self.cache_directory)])
        return DamagedIndexError(
            f"{self.path} is damaged ({cause}). `sightrank cache repair {option}` keeps the readable rows, "
            f"and `sightrank cache clear {option}` deletes everything, including handles."
        )

    def check_version(self, version: int) -> None:
        """Raise `StorageError` if the format `version` is newer than this release's."""
        if version > schema.VERSION:
            raise StorageError(
                f"{self.path} was written by a later release of sightrank: it has format {version}, and this release "
                f"reads up to format {schema.VERSION}. Upgrade sightrank, or use another cache_dir."
            )

    def check_integrity(self, *tables: str) -> None:
        """Raise `DamagedIndexError` for damage that lookups would miss, in `tables` or by default in all tables."""
        pragmas = [f"PRAGMA integrity_check({table})" for table in tables] if tables else ["PRAGMA integrity_check"]
        with self.acquire_connection() as connection:
            for pragma in pragmas:
                if connection.execute(pragma).fetchall() != [("ok",)]:
                    raise self.build_damage_error("it fails SQLite's integrity check")

    def measure_usage(self) -> DatabaseUsage:
        """Measure the file. All values are zero without one."""
        if self.path is None or not self.exists:
            return DatabaseUsage(records={"entries": 0, "bytes": 0}, units={"entries": 0, "bytes": 0})

        with self.acquire_connection() as connection:
            query = "SELECT count(*), total(length(value)) FROM records"
            record_count, record_bytes = connection.execute(query).fetchone()
            (unit_count,) = connection.execute("SELECT count(*) FROM units").fetchone()
        other_bytes = self.path.stat().st_size - int(record_bytes)
        return DatabaseUsage(
            records={"entries": record_count, "bytes": int(record_bytes)},
            units={"entries": unit_count, "bytes": other_bytes},
        )

    def copy_to_memory(self) -> Database:
        """Return a copy, damage included, for use while the disk fails. It is empty if the file can't be read."""
        copy = Database(None)
        try:
            with self.acquire_connection(allow_old_version=True) as source, copy.lock_exclusively() as target:
                source.execute("BEGIN")
                with source:
                    schema.read_version(source)  # takes the lock with a timeout; `backup` would wait forever
                    source.backup(target)
        except StorageError:
            return Database(None)

        with suppress(DamagedIndexError), copy.open_transaction() as connection:
            schema.randomize_document_ids(connection)
        return copy

    @contextmanager
    def clear(self) -> Iterator[None]:
        """Lock the database, run the block, and then empty the file in place, as other processes may have it open."""
        with self.lock_exclusively(_CLEAR_TIMEOUT_SECONDS) as connection:
            yield
            with suppress(sqlite3.DatabaseError):  # a full disk has no space for a journal
                connection.execute("PRAGMA journal_mode = MEMORY")
            reset_database(connection)
            migrations.upgrade_database(connection)

    def close(self) -> None:
        """Close this process's connection. The next use opens a new one."""
        with self._lock():
            while self._connections():
                self._connections().pop().close()

    def _connect(self, timeout_seconds: float = _LOCK_TIMEOUT_SECONDS) -> sqlite3.Connection:
        if self.path:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Closing a file releases all of the process's locks on it, so only SQLite may open an existing one.
            if not self.path.exists():
                self.path.touch(0o600)
        location = self.path or ":memory:"
        return sqlite3.connect(location, timeout=timeout_seconds, isolation_level=None, check_same_thread=False)

    def _get_connection(self, allow_old_version: bool) -> sqlite3.Connection:
        connections = self._connections()
        if not connections:
            self._is_upgraded = False
            connections.append(self._connect())
            connections[0].executescript("PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;")
        connection = connections[0]
        if self._is_upgraded:
            return connection

        version = schema.read_version(connection)
        self.check_version(version)
        if version > 0 and allow_old_version:
            return connection
        if version < schema.VERSION:
            migrations.upgrade_database(connection)
        self._is_upgraded = True
        return connection


def reset_database(connection: sqlite3.Connection) -> None:
    """Drop everything with SQLite's reset procedure, which also works on a damaged file."""
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_RESET_DATABASE, True)
    connection.execute("VACUUM")
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_RESET_DATABASE, False)
    connection.execute("PRAGMA user_version = 0")
