"""Runs `python -m sightrank` in processes that are forked after torch's import, which takes most of a short run.

The server reads one JSON request in each line. It answers with the child's pid, and then with its exit code and stderr.
"""

import json
import os
import resource
import runpy
import select
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib import import_module

# Third-party modules only, so that sightrank starts as it does in a new process.
PRELOADED_MODULES = ("torch", "peft", "scipy.stats", "transformers.models.auto.processing_auto")
TIMEOUT_SECONDS = 120


class ForkClient:
    """A connection to the server, which runs one command at a time."""

    def __init__(self, server_process):
        self._server_process = server_process
        self.child_pid = None

    def start_command(self, arguments, max_file_bytes=None):
        request = {"arguments": list(map(str, arguments)), "max_file_bytes": max_file_bytes}
        self._server_process.stdin.write(json.dumps(request).encode() + b"\n")
        self.child_pid = json.loads(self._server_process.stdout.readline())

    def has_exited(self, timeout_seconds):
        readable_files, _, _ = select.select([self._server_process.stdout], [], [], timeout_seconds)
        return bool(readable_files)

    def send_signal(self, signal_number):
        with suppress(ProcessLookupError):  # the exit code then shows that the command had finished
            os.kill(self.child_pid, signal_number)

    def wait_for_exit(self):
        """Return the command's exit code and stderr. After TIMEOUT_SECONDS, kill it and raise `TimeoutError`."""
        has_timed_out = not self.has_exited(TIMEOUT_SECONDS)
        if has_timed_out:
            self.send_signal(signal.SIGKILL)
        exit_code, stderr = json.loads(self._server_process.stdout.readline())
        if has_timed_out:
            raise TimeoutError(f"The command was still running after timeout={TIMEOUT_SECONDS} s: {stderr}")
        return exit_code, stderr


@contextmanager
def start_fork_server():
    # The pipes are unbuffered, so that `select` sees every line that hasn't been read.
    with subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        yield ForkClient(process)


def serve_requests():
    for module_name in PRELOADED_MODULES:
        import_module(module_name)

    for line in sys.stdin:
        read_descriptor, write_descriptor = os.pipe()
        child_pid = os.fork()
        if child_pid == 0:
            os.close(read_descriptor)
            run_command(stderr_descriptor=write_descriptor, **json.loads(line))

        os.close(write_descriptor)
        print(child_pid, flush=True)
        with open(read_descriptor) as stderr_file:
            stderr = stderr_file.read()
        _, status = os.waitpid(child_pid, 0)
        print(json.dumps([os.waitstatus_to_exitcode(status), stderr]), flush=True)


def run_command(arguments, max_file_bytes, stderr_descriptor):
    """Run the command in the child, and exit as it does."""
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_descriptor, sys.stdin.fileno())
    os.dup2(null_descriptor, sys.stdout.fileno())
    os.dup2(stderr_descriptor, sys.stderr.fileno())

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores SIGINT
    if max_file_bytes is not None:
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    sys.argv = ["sightrank", *arguments]
    runpy.run_module("sightrank", run_name="__main__")
    sys.exit(0)


if __name__ == "__main__":
    serve_requests()
    os._exit(0)  # torch's teardown takes over a second
