"""Processes share the disk cache without locks."""

import subprocess
import sys
import time

import pytest
from disks import list_cache_files

from sightrank.storage.disk_cache import DiskCache
from sightrank.storage.tiers import Tier

BUDGET_BYTES = 4_000_000
MAX_ENTRY_BYTES = 81_000
WRITER_COUNT = 2
WRITER_SCRIPT = f"""
import itertools, pathlib, sys, numpy
from sightrank.storage.disk_cache import DiskCache
from sightrank.storage.tiers import Tier

cache = DiskCache(pathlib.Path(sys.argv[1]), {BUDGET_BYTES})
for write_count in itertools.count():
    number = write_count % 90
    cache.put(Tier.FEATURES, str(number), {{"0": numpy.full(10_000, number)}})
    if write_count == 200:
        print(flush=True)
"""


@pytest.fixture(scope="module")
def killed_writers_directory(tmp_path_factory):
    """Kill concurrent writers after each has exceeded the budget, and return their cache directory."""
    directory = tmp_path_factory.mktemp("writers")
    command = [sys.executable, "-c", WRITER_SCRIPT, directory]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(WRITER_COUNT)]
    for writer in writers:
        writer.stdout.readline()
    time.sleep(0.1)

    exit_codes = [writer.poll() for writer in writers]
    for writer in writers:
        writer.kill()
        writer.communicate()
    assert exit_codes == [None] * WRITER_COUNT
    return directory


def test_killed_writers_leave_complete_entries(killed_writers_directory):
    cache = DiskCache(killed_writers_directory, budget_bytes=0)
    digests = [path.stem for path in list_cache_files(killed_writers_directory)]

    last_values = [cache.get(Tier.FEATURES, digest)["0"][-1] for digest in digests]

    assert digests
    assert last_values == [int(digest) for digest in digests]


def test_killed_writers_exceed_budget_by_at_most_one_entry_each(killed_writers_directory):
    total_bytes = sum(path.stat().st_size for path in list_cache_files(killed_writers_directory))

    assert total_bytes <= BUDGET_BYTES + WRITER_COUNT * MAX_ENTRY_BYTES
