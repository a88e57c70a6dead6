"""A full disk, killed indexers and concurrent indexers leave the same index as one uninterrupted run."""

import random
import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from disks import INDEX_FILE

FILE_COUNT = 150
WORDS_PER_FILE = 600
VOCABULARY_SIZE = 300
KILL_COUNT = 6
CHANGED_FILES_PER_KILL = 30
MAX_FILE_BYTES = 300_000

# The script avoids the VLM, whose import would take most of each run.
INDEXER_SCRIPT = """
import sys
from pathlib import Path
from sightrank.documents.scanning import scan_paths
from sightrank.encoders.models import Encoders
from sightrank.search.indexer import Indexer
from sightrank.storage.index import Index
from sightrank.storage.store import Store
store = Store(Path(sys.argv[2]))
print(flush=True)
Indexer(Index(store.database), Encoders(), store).update(scan_paths(sys.argv[1]))
"""


@dataclass
class CrashScenario:
    docs_directory: Path
    cache_directory: Path
    full_disk_stderr: str
    concurrent_stderrs: list[str]


def write_random_files(directory, file_numbers, rng):
    for number in file_numbers:
        words = [f"w{rng.randrange(VOCABULARY_SIZE)}x" for _ in range(WORDS_PER_FILE)]
        (directory / f"{number}.txt").write_text(" ".join(words))


def start_indexer(docs_directory, cache_directory, **popen_options):
    """Start an indexer process, and return it once its imports have finished."""
    command = [sys.executable, "-B", "-c", INDEXER_SCRIPT, docs_directory, cache_directory]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen_options)
    process.stdout.readline()
    return process


def read_stderr(process):
    _, stderr = process.communicate()
    return stderr


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """Index on a full disk, then kill several indexers while the files change, then run two to completion."""
    rng = random.Random(0)
    docs_directory = tmp_path_factory.mktemp("docs")
    cache_directory = tmp_path_factory.mktemp("crashes") / "cache"
    write_random_files(docs_directory, range(FILE_COUNT), rng)

    full_disk_stderr = read_stderr(start_indexer(docs_directory, cache_directory, preexec_fn=limit_file_size))

    for _ in range(KILL_COUNT):
        with start_indexer(docs_directory, cache_directory) as process:
            time.sleep(rng.uniform(0.05, 0.4))
            process.kill()
        write_random_files(docs_directory, rng.sample(range(FILE_COUNT), CHANGED_FILES_PER_KILL), rng)

    processes = [start_indexer(docs_directory, cache_directory) for _ in range(2)]
    concurrent_stderrs = [read_stderr(process) for process in processes]
    return CrashScenario(docs_directory, cache_directory, full_disk_stderr, concurrent_stderrs)


def test_indexer_reports_full_disk(scenario):
    assert "can't be written" in scenario.full_disk_stderr


def test_concurrent_indexers_succeed(scenario):
    assert scenario.concurrent_stderrs == ["", ""]


def test_database_is_intact(scenario):
    with closing(sqlite3.connect(scenario.cache_directory / INDEX_FILE)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("SELECT count(*) FROM documents").fetchone() == (FILE_COUNT,)


def test_results_match_clean_index(scenario, make_reranker):
    recovered_reranker = make_reranker(cache_dir=scenario.cache_directory, encoders="none")
    clean_reranker = make_reranker(encoders="none")

    for query in ("w7x w150x", "w299x"):
        result = recovered_reranker.search(query, scenario.docs_directory, depth=5)
        expected = clean_reranker.search(query, scenario.docs_directory, depth=5)
        assert result.hits == expected.hits
