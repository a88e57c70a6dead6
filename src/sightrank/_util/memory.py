"""Returns unused memory to the operating system."""

import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol
from weakref import WeakSet

from sightrank._util.forks import PerProcess

# Parameters of mallopt, from malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_MAX_C_INT = 2**31 - 1

_is_trimming_disabled = ContextVar("sightrank_is_trimming_disabled", default=False)


class BufferOwner(Protocol):
    """A model with working memory that it can free while it is idle."""

    def release_buffers(self) -> None: ...


class BufferRegistry:
    """A set of weak references to `BufferOwner`s."""

    def __init__(self) -> None:
        self._lock = PerProcess(threading.Lock)
        self._owners: WeakSet[BufferOwner] = WeakSet()

    def add(self, owner: BufferOwner) -> None:
        with self._lock():
            self._owners.add(owner)

    def release_buffers(self) -> None:
        with self._lock():
            owners = list(self._owners)
        for owner in owners:
            owner.release_buffers()


# Process-wide, because the models of all rerankers compete for the same memory.
buffer_registry = BufferRegistry()


def release_idle_buffers() -> None:
    """Free idle models' working memory before another model loads. It is about 0.5 GB, and cheap to reallocate."""
    buffer_registry.release_buffers()
    trim_heap()


def trim_heap() -> None:
    """Release the free blocks that glibc retains between live ones: 0.3 GB after a cache evicts many large arrays."""
    if not _is_trimming_disabled.get():
        _call_glibc("malloc_trim", 0)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory mapped, so that a training step reuses the previous step's gigabyte without page faults.

    `trim_heap` does nothing inside the block. The `mallopt` settings last until the process exits.
    """
    _call_glibc("mallopt", _M_MMAP_MAX, 0)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, _MAX_C_INT)
    token = _is_trimming_disabled.set(True)
    try:
        yield
    finally:
        _is_trimming_disabled.reset(token)


def release_pages(mapping: mmap.mmap) -> None:
    """Drop the pages of `mapping` from the process's resident set. They stay in the system's page cache."""
    if hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def _call_glibc(function_name: str, *arguments: int) -> None:
    """Call a function of glibc, or do nothing on a platform that lacks it."""
    if sys.platform == "linux":
        function = getattr(ctypes.CDLL(None), function_name, None)
        if function is not None:
            function(*arguments)
