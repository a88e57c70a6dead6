"""Runs the parsers in a pool of child processes. `sandbox_main` is the child's side of the protocol."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from sightrank._util import limits
from sightrank._util.forks import PerProcess
from sightrank._util.threads import get_thread_count
from sightrank.documents.source import Source
from sightrank.errors import InputError, LimitError, build_transient_error

logger = logging.getLogger(__name__)

# "crashed" and "killed" mean that the process ended without a reply. `sandbox_main` describes the other statuses.
type _Status = Literal[
    "success", "data_required", "input_error", "parser_error", "time_limit", "memory_limit", "crashed", "killed"
]
type _Reply = tuple[_Status, Any]

_WORKER_SCRIPT = Path(__file__).with_name("sandbox_main.py")
MAX_WORKERS = 4  # bounds the parsers' total memory
_MIN_WORKERS = 2  # so that one slow page doesn't block all other requests
_MAX_CACHED_FAILURES = 1000
_LIMIT_STATUSES = ("time_limit", "memory_limit")
_FAULT_SIGNALS = {code for code in signal.Signals if code.name in ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE")}


def run_parser(source: Source, display_name: str, format_name: str, step: str, *arguments: object) -> Any:
    """Call a parser function on a file in a child process.

    Args:
        source: The file's content.
        display_name: The name of the file, or of its page, in error messages.
        format_name: The name of its format in error messages.
        step: The function, as "module.function" in `parsers`.
        *arguments: The function's arguments after the file.

    Returns:
        The function's result. A generator's items are returned as a list.

    Raises:
        LimitError: The function exceeds the limit on CPU time or memory, or the file exceeds a limit.
        InputError: The file can't be parsed. The error is transient if the process was killed twice.
    """
    pool = _get_worker_pool()
    status, value = pool.run_step(source, step, arguments)
    if status in ("crashed", "killed"):  # a retry in another process shows whether the file is the cause
        status, value = pool.run_step(source, step, arguments)

    if status != "success":
        raise _build_error(status, value, display_name, format_name)
    return value


def has_faulted(return_code: int) -> bool:
    """Return whether a process ended on a signal that it raised itself. Other exits may be unrelated to the file."""
    return -return_code in _FAULT_SIGNALS


def _build_error(status: _Status, value: Any, display_name: str, format_name: str) -> Exception:
    match status:
        case "input_error":
            error_type: type[InputError] = type(value)
            return error_type(f"{display_name} {str(value).strip()}")
        case "time_limit":
            return LimitError(
                f"{display_name} takes more than {limits.MAX_PARSER_SECONDS} seconds to read, which is the limit."
            )
        case "memory_limit":
            return LimitError(
                f"{display_name} takes more than {limits.MAX_PARSER_MEMORY_BYTES:,} bytes to read, which is the limit."
            )
        case "killed":
            return build_transient_error(
                f"{display_name} can't be read: its parser crashed twice; it was killed, or ran out of memory."
            )
    cause = value or "its parser crashed"
    return InputError(f"{display_name} is not a readable {format_name}: {cause.rstrip('.')}.")


class _Worker:
    """One child process, which handles one request at a time."""

    def __init__(self, start_cause: str) -> None:
        # The child gets sys.path, because the application may have extended it.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._child = subprocess.Popen(
            [sys.executable, "-P", _WORKER_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
        )
        self._finalizer = weakref.finalize(self, _kill_child, self._child, os.getpid())
        self._stop_cause = "exited while idle"
        logger.debug("Started sandbox process %d: %s", self._child.pid, start_cause)

    @property
    def is_alive(self) -> bool:
        return self._finalizer.alive and self._child.poll() is None

    def call(self, digest: str, data: bytes | None, step: str, arguments: tuple[object, ...]) -> _Reply:
        """Send a request and wait for its reply. `data` may be None if the process has this `digest` open."""
        assert self._child.stdin
        assert self._child.stdout
        request = (digest, data, limits.MAX_PARSER_SECONDS, limits.MAX_PARSER_MEMORY_BYTES, step, arguments)
        status: _Status = "crashed"
        value = None
        try:
            pickle.dump(request, self._child.stdin, pickle.HIGHEST_PROTOCOL)
            self._child.stdin.flush()
            status, value = pickle.load(self._child.stdout)
        except OSError, EOFError, pickle.UnpicklingError:
            pass
        finally:
            # This also runs after Ctrl-C, which leaves a partial message in a pipe.
            if status == "crashed" or status in _LIMIT_STATUSES:
                self._stop_cause = f"{status} in {step}"
                self.stop_process()

        if status == "crashed" and not has_faulted(self._child.returncode):
            self._stop_cause = f"killed in {step}"
            return "killed", None
        return status, value

    def stop_process(self) -> None:
        self._finalizer()

    def describe_exit(self) -> str:
        return f"process {self._child.pid} ({self._stop_cause}, return code {self._child.returncode})"


def _kill_child(child: subprocess.Popen[bytes], parent_pid: int) -> None:
    if os.getpid() == parent_pid:  # a fork inherits the finalizer, but doesn't own the child
        with suppress(OSError), child:
            child.kill()


class _WorkerPool:
    """The child processes, and a cache of the requests that exceeded a limit, so that each runs only once."""

    def __init__(self) -> None:
        self._idle_workers: list[_Worker] = []
        self._worker_slots = threading.BoundedSemaphore(min(max(get_thread_count(), _MIN_WORKERS), MAX_WORKERS))
        self._cached_failures: OrderedDict[object, _Status] = OrderedDict()

    def run_step(self, source: Source, step: str, arguments: tuple[object, ...]) -> _Reply:
        request_key = (source.digest, step, arguments[:1])  # the first argument is the page index, if there is any
        with self._worker_slots:
            cached_status = self._cached_failures.get(request_key)
            if cached_status is not None:
                return cached_status, None

            worker = self._acquire_worker()
            try:
                status, value = worker.call(source.digest, None, step, arguments)
                if status == "data_required":
                    status, value = worker.call(source.digest, source.read(), step, arguments)
            finally:
                self._idle_workers.append(worker)

            if status in _LIMIT_STATUSES:  # a crash isn't cached, because its cause may be external
                self._cached_failures[request_key] = status
                if len(self._cached_failures) > _MAX_CACHED_FAILURES:
                    self._cached_failures.popitem(last=False)
        return status, value

    def _acquire_worker(self) -> _Worker:
        """Return the most recently used live worker, which has the latest documents open, or else start one."""
        start_cause = "no idle process"
        while True:
            try:
                worker = self._idle_workers.pop()  # atomic, unlike a length check and a pop
            except IndexError:
                break
            if worker.is_alive:
                return worker

            worker.stop_process()
            start_cause = f"restart of {worker.describe_exit()}"
            logger.debug("Discarded sandbox %s", worker.describe_exit())
        return _Worker(start_cause)


# The pool is process-wide, because its size bounds the parsers' total memory, and because a `PdfPage` calls it
# lazily without belonging to any reranker. A forked process gets a new pool, since it must not share the pipes.
_get_worker_pool = PerProcess(_WorkerPool)
