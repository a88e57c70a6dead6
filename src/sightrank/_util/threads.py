"""Determines the number of CPU threads that every engine and thread pool of this process may use."""

import math
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

from sightrank._util.forks import PerProcess

_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _ThreadSettings:
    """The thread counts that were set explicitly, by their owners, oldest first."""

    def __init__(self) -> None:
        self._lock = PerProcess(threading.Lock)
        self._counts: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    def set_count(self, owner: object, thread_count: int | None) -> None:
        with self._lock():
            self._counts.pop(owner, None)
            if thread_count is not None:
                self._counts[owner] = thread_count

    def get_latest_count(self) -> int | None:
        with self._lock():
            counts = list(self._counts.values())
        return counts[-1] if counts else None


# Process-wide, because rerankers share their engines, and the libraries' thread pools are process-wide too.
_settings = _ThreadSettings()


def get_thread_count() -> int:
    """Return the number of CPU threads to use. Call it when work starts, because `set_thread_count` may change it."""
    return get_explicit_thread_count() or get_default_thread_count()


def get_explicit_thread_count() -> int | None:
    """Return the latest count that `set_thread_count` has set and that still applies, or None."""
    return _settings.get_latest_count()


def set_thread_count(owner: object, thread_count: int | None) -> None:
    """Set the process's thread count, until `owner` sets None or is garbage-collected."""
    previous_count = get_thread_count()
    _settings.set_count(owner, thread_count)
    # BLAS reads the affinity and OMP_NUM_THREADS by itself, but not the cgroups.
    if get_thread_count() != previous_count or get_thread_count() == _get_process_cgroup_limit():
        from threadpoolctl import threadpool_limits

        threadpool_limits(get_thread_count(), user_api="blas")


def get_default_thread_count() -> int:
    """Return the smallest of the limits that the CPU affinity, the cgroups and `OMP_NUM_THREADS` set."""
    limits = [os.process_cpu_count() or 1, _get_process_cgroup_limit(), _read_openmp_limit()]
    return min(limit for limit in limits if limit is not None)


def read_cgroup_limit(membership_path: Path, cgroup_root: Path) -> int | None:
    """Return the smallest CPU quota of a process's cgroups and their ancestors, in CPUs rounded up, or None.

    Args:
        membership_path: A file in the format of /proc/self/cgroup.
        cgroup_root: The directory where cgroup v2, or the controllers of cgroup v1, are mounted.
    """
    try:
        memberships = membership_path.read_text(errors="replace").splitlines()
    except OSError:
        return None

    quotas = []
    for membership in memberships:
        _, _, description = membership.partition(":")
        controllers, _, cgroup_name = description.partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # In a container, the mount's root may be the process's own cgroup, so that only the last ancestor exists.
        cgroup_path = Path(cgroup_name.lstrip("/"))
        for ancestor in (cgroup_path, *cgroup_path.parents):
            with suppress(OSError, ValueError, ZeroDivisionError):
                quotas.append(_read_cpu_quota(cgroup_root / controllers / ancestor, is_version2=not controllers))
    return min((math.ceil(quota) for quota in quotas if quota > 0), default=None)


def _read_cpu_quota(directory: Path, *, is_version2: bool) -> float:
    """Return a cgroup's quota in CPUs, which is negative if it is unlimited."""
    if is_version2:
        quota, period = (directory / "cpu.max").read_text().split()
    else:
        quota = (directory / "cpu.cfs_quota_us").read_text()
        period = (directory / "cpu.cfs_period_us").read_text()
    return -1 if quota == "max" else int(quota) / int(period)


@cache
def _get_process_cgroup_limit() -> int | None:
    return read_cgroup_limit(_CGROUP_MEMBERSHIP_PATH, _CGROUP_ROOT)


def _read_openmp_limit() -> int | None:
    """Return the count for the outermost level of `OMP_NUM_THREADS`, or None if that is unset or invalid."""
    first_level = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if not first_level.isdecimal():
        return None
    return int(first_level) or None
