"""Helpers that write files, inspect a cache directory and simulate disk conditions."""

import resource
import signal
import subprocess
from contextlib import contextmanager

import pytest

INDEX_FILE = "index-v1/index.sqlite"
SECRET = "zyxwvutsr"


def write_files(directory, texts_by_path):
    for relative_path, text in texts_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return directory


def write_museum_files(directory):
    """Write open.txt, which is about a museum, and secret.txt, which contains `SECRET`."""
    return write_files(directory, {"open.txt": "The museum opens at nine.", "secret.txt": f"It is {SECRET}."})


def list_cache_files(cache_directory):
    return sorted(cache_directory.rglob("*.safetensors"))


def is_stored(cache_directory, word):
    """Return whether any file below `cache_directory` holds `word`."""
    for path in cache_directory.rglob("*"):
        try:
            if path.is_file() and word.encode() in path.read_bytes():
                return True
        except FileNotFoundError:  # a running server deleted its journal
            continue
    return False


def join_snippets(result):
    return " ".join(hit.snippet for hit in result)


@contextmanager
def limit_file_size(byte_count):
    """Make this process's writes beyond `byte_count` fail, as they do on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    old_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, old_handler)


@contextmanager
def mount_drive(mount_point):
    """Mount an empty tmpfs at `mount_point`, or skip the test if the user lacks permission."""
    process = subprocess.run(["mount", "-t", "tmpfs", "none", mount_point], capture_output=True)
    if process.returncode != 0:
        pytest.skip("this user can't mount a tmpfs")
    try:
        yield mount_point
    finally:
        subprocess.run(["umount", mount_point], check=True)
