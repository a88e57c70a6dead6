"""Runs the parsers in a child process, which isolates the parent from their crashes and their resource use.

It runs as a script. Requests and replies are pickles on stdin and stdout. A reply is a status and a value:

- "success", with the function's result.
- "data_required", with None: the request has no `data`, and no document with its `digest` is open.
- "input_error", with the `InputError` that the parser raised.
- "parser_error", with the message of any other exception.
- "time_limit" or "memory_limit", with None. The process then exits.
"""

import os
import pickle
import signal
import sys
import threading
import time
from collections import OrderedDict
from importlib import import_module
from types import ModuleType
from typing import Any

import psutil

_MAX_OPEN_DOCUMENTS = 4
_WATCHDOG_INTERVAL_SECONDS = 0.02
_STDIN_DESCRIPTOR = 0
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


class ParserServer:
    """The request loop, with a watchdog thread that enforces each request's limits."""

    def __init__(self) -> None:
        self._open_documents: OrderedDict[tuple[str, str], Any] = OrderedDict()
        self._reply_stream = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "wb")
        os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)  # so that a parser's printed output can't corrupt a reply
        self._process = psutil.Process()
        self._request_active = threading.Event()
        self._reply_lock = threading.Lock()
        # The process totals at which the watchdog aborts the current request.
        self._max_cpu_seconds = 0.0
        self._max_resident_bytes = 0

    def serve_requests(self) -> None:
        """Handle requests until the parent closes stdin."""
        threading.Thread(target=self._run_watchdog, daemon=True).start()
        request_stream = open(_STDIN_DESCRIPTOR, "rb")  # noqa: SIM115
        while request_stream.peek(1):
            digest, data, timeout_seconds, max_memory_bytes, step, arguments = pickle.load(request_stream)
            module_name, _, function_name = step.partition(".")
            module = import_module(f"sightrank.documents.parsers.{module_name}")

            self._max_cpu_seconds = time.process_time() + timeout_seconds
            self._max_resident_bytes = self._get_resident_bytes() + max_memory_bytes
            self._request_active.set()
            status, value = self._call_parser(digest, data, module, function_name, arguments)
            with self._reply_lock:
                self._request_active.clear()
                self._send_reply(status, value)

            del data, value
            if self._get_resident_bytes() > max_memory_bytes:
                # PDFium retains the objects that it parsed until their document is closed.
                self._evict_documents(max_count=0)

    def _call_parser(
        self, digest: str, data: bytes | None, module: ModuleType, function_name: str, arguments: tuple[Any, ...]
    ) -> tuple[str, object]:
        """Return the reply to a request.

        The functions of a module with `open_document` receive an open document, which is cached between requests.
        Those of other modules receive `data`, and yield its parts.
        """
        from sightrank.errors import InputError

        document_key = (module.__name__, digest)
        if document_key not in self._open_documents and data is None:
            return "data_required", None

        try:
            function = getattr(module, function_name)
            if not hasattr(module, "open_document"):
                return "success", list(function(data, *arguments))

            if document_key not in self._open_documents:
                self._open_documents[document_key] = module.open_document(data)
                self._evict_documents(_MAX_OPEN_DOCUMENTS)
            self._open_documents.move_to_end(document_key)
            return "success", function(self._open_documents[document_key], *arguments)
        except InputError as error:
            return "input_error", error
        except BaseException as error:  # parsers raise many types on damaged data, and a Rust panic is no Exception
            return "parser_error", str(error) or type(error).__name__

    def _evict_documents(self, max_count: int) -> None:
        """Close the least recently used documents until at most `max_count` are open."""
        while len(self._open_documents) > max_count:
            _, document = self._open_documents.popitem(last=False)
            document.close()

    def _send_reply(self, status: str, value: object) -> None:
        pickle.dump((status, value), self._reply_stream, pickle.HIGHEST_PROTOCOL)
        self._reply_stream.flush()

    def _run_watchdog(self) -> None:
        """Abort the process when a request exceeds a limit.

        A thread suffices, because the native parsers release the GIL. An rlimit would work on Linux only.
        """
        while self._request_active.wait():
            time.sleep(_WATCHDOG_INTERVAL_SECONDS)
            with self._reply_lock:
                if not self._request_active.is_set():
                    continue
                if time.process_time() > self._max_cpu_seconds:
                    self._abort_request("time_limit")
                elif self._get_resident_bytes() > self._max_resident_bytes:
                    self._abort_request("memory_limit")

    def _abort_request(self, status: str) -> None:
        try:
            self._send_reply(status, None)
        finally:
            os._exit(1)

    def _get_resident_bytes(self) -> int:
        return int(self._process.memory_info().rss)


def _register_package_stub() -> None:
    """Make `sightrank` importable without running its __init__, whose imports would triple the startup time."""
    package = ModuleType("sightrank")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    sys.modules["sightrank"] = package


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    _register_package_stub()
    ParserServer().serve_requests()
    os._exit(0)
