"""Imports OpenVINO with its telemetry disabled. Other modules import it from here only."""

import os
import sys

from sightrank.errors import ModelError

# OpenVINO reports every import and conversion, unless its telemetry package can't be imported: then it uses a stub.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402

__all__ = ["claim_threads", "ov"]


class _ThreadPoolOwner:
    """The process that started OpenVINO's thread pool. It needs no lock: racing threads write the same pid."""

    def __init__(self) -> None:
        self._pid: int | None = None

    def claim(self) -> bool:
        """Make this process the owner if there is none, and return whether it is the owner."""
        if self._pid is None:
            self._pid = os.getpid()
        return self._pid == os.getpid()


# Process-wide, like the thread pool. A forked child inherits the parent's pid here, which is how it is detected.
_thread_pool_owner = _ThreadPoolOwner()


def claim_threads() -> None:
    """Check that this process can use OpenVINO's thread pool. Call it before each inference.

    Raises:
        ModelError: If the pool was started before a fork. The child has none of its threads, and would deadlock.
    """
    if not _thread_pool_owner.claim():
        raise ModelError(
            "The model ran before this process was forked, and a fork doesn't copy its threads. Rank only after the "
            'fork (under gunicorn, omit --preload), or start workers with multiprocessing\'s "spawn".'
        )
