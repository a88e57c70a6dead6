"""The index follows its files, and reads only what has changed."""

import json
import logging
import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from disks import INDEX_FILE, is_stored, write_files
from samples import build_page_text, write_pdf

from sightrank import Reranker, StorageError, on_progress
from sightrank._util.digests import hash_values
from sightrank.documents import ocr
from sightrank.documents.source import Source
from sightrank.encoders.models import TextEncoder
from sightrank.search import indexer
from sightrank.search.reading import DocumentReader
from sightrank.storage.disk_cache import DiskCache
from sightrank.storage.tiers import Tier


@pytest.fixture
def docs(tmp_path, scanned_page):
    directory = write_files(tmp_path / "docs", {"sub/secret.txt": "The password is zyxwvutsr, said the owl."})
    write_pdf(directory / "a.pdf", [build_page_text("moon"), build_page_text("harbour")])
    scanned_page.save(directory / "scan.png")
    return directory


@pytest.fixture
def open_reranker(make_reranker, cache_directory):
    """A factory of rerankers that have the default encoders, and share an index on disk."""
    return lambda **options: make_reranker(cache_dir=cache_directory, **options)


@pytest.fixture
def parsed_documents(monkeypatch):
    """A list that gets each document that the indexer parses."""
    documents = []
    parse_document = DocumentReader.build_document

    def record_document(*arguments):
        document = parse_document(*arguments)
        documents.append(document)
        return document

    monkeypatch.setattr(DocumentReader, "build_document", record_document)
    return documents


@pytest.fixture
def indexed_docs(open_reranker, docs, parsed_documents, monkeypatch):
    """`docs` after indexing. From here on, `parsed_documents` starts empty and OCR fails."""
    open_reranker().index(docs)
    parsed_documents.clear()
    monkeypatch.setattr(ocr, "recognize_lines", None)
    return docs


@pytest.fixture
def encoded_texts(indexed_docs, monkeypatch):
    """A list that gets each text that is embedded after indexing."""
    texts = []
    encode = TextEncoder.encode

    def record_texts(encoder, batch):
        texts.extend(batch)
        return encode(encoder, batch)

    monkeypatch.setattr(TextEncoder, "encode", record_texts)
    return texts


def list_hit_names(result):
    return [os.path.basename(hit.id) for hit in result]


def test_index_parses_each_file_once(make_indexing_reranker, docs, parsed_documents):
    report = make_indexing_reranker().index(docs)

    assert report.candidates == 4
    assert len(parsed_documents) == 3


def test_indexed_content_under_new_path_is_not_parsed(open_reranker, indexed_docs, parsed_documents, encoded_texts):
    (indexed_docs / "scan.png").rename(indexed_docs / "sub/moved.png")
    shutil.copy(indexed_docs / "a.pdf", indexed_docs / "sub/copy.pdf")

    scan_result = open_reranker().search("glacierx", indexed_docs, depth=1)
    subdirectory_result = open_reranker().search("moon", indexed_docs / "sub")

    assert list_hit_names(scan_result) == ["moved.png"]
    assert len(subdirectory_result) == 4
    assert parsed_documents == []
    assert encoded_texts == []


def test_changed_file_reuses_embeddings_of_unchanged_pages(
    open_reranker, indexed_docs, parsed_documents, encoded_texts
):
    write_pdf(indexed_docs / "a.pdf", [build_page_text("moon"), build_page_text("desert")])

    result = open_reranker().search("desert", indexed_docs, depth=1)

    assert list_hit_names(result) == ["a.pdf#page=2"]
    assert [document.unit_count for document in parsed_documents] == [2]
    assert len(encoded_texts) == 1
    assert "desert" in encoded_texts[0]


def test_file_with_former_content_of_earlier_file_is_searchable(make_indexing_reranker, tmp_path, monkeypatch):
    monkeypatch.setattr(indexer, "_MAX_BATCH_FILES", 1)
    directory = write_files(tmp_path / "docs", {"a.log.txt": "The old entries."})
    reranker = make_indexing_reranker(effort="low")
    reranker.search("entries", directory)
    write_files(directory, {"a.log.txt": "The new entries.", "b.log.txt": "The old entries."})

    result = reranker.search("old entries", directory)

    assert list_hit_names(result) == ["b.log.txt", "a.log.txt"]


def test_another_vlm_reuses_index(indexed_docs, parsed_documents, cache_directory):
    Reranker(cache_dir=cache_directory, encoders="none").index(indexed_docs, prepare=False)

    assert parsed_documents == []


def test_other_indexed_directories_do_not_affect_result(open_reranker, make_reranker, docs, tmp_path):
    texts_by_path = {f"{number}.txt": "moon " * (number + 1) for number in range(5)}
    open_reranker().index(write_files(tmp_path / "docs2", texts_by_path))

    result = open_reranker().search("the moon", docs)

    assert result.hits == make_reranker().search("the moon", docs).hits


def test_update_logs_counts_without_file_names(make_indexing_reranker, tmp_path, caplog):
    directory = write_files(tmp_path / "docs", {"payroll.txt": "Salaries."})
    reranker = make_indexing_reranker()
    reranker.search("salaries", directory)
    write_files(directory, {"payroll-copy.txt": "Salaries.", "payroll-new.txt": "Bonuses."})

    with caplog.at_level(logging.DEBUG, "sightrank"):
        reranker.search("salaries", directory)

    assert "3 files scanned, 2 stale, 1 read" in caplog.text
    assert "payroll" not in caplog.text


def test_temporarily_missing_directory_is_retried(make_indexing_reranker, docs, tmp_path):
    def move_subdirectory(task, *_):
        if task == "Reading files" and (docs / "sub").exists():
            (docs / "sub").rename(tmp_path / "moved")

    with on_progress(move_subdirectory):
        first_result = make_indexing_reranker().search("password", docs)
    (tmp_path / "moved").rename(docs / "sub")
    second_result = make_indexing_reranker().search("password", docs, depth=1)

    assert len(first_result) == 3
    assert "secret.txt can't be read" in first_result.notes[0]
    assert list_hit_names(second_result) == ["secret.txt"]
    assert not any("Skipped" in note for note in second_result.notes)


def corrupt_after_indexing(path):
    """Return a context manager that overwrites `path` as soon as the indexer has read every file."""

    def corrupt_file(task, completed_count, total_count):
        if task == "Reading files" and completed_count == total_count:
            path.write_bytes(b"now it is junk")

    return on_progress(corrupt_file)


def test_search_skips_file_changed_before_scoring(open_reranker, docs):
    with corrupt_after_indexing(docs / "scan.png"):
        result = open_reranker().search("glacierx", docs)

    assert any("scan.png changed" in note for note in result.notes)
    assert len(result) == 3


def test_index_skips_file_changed_before_preparation(open_reranker, docs):
    with corrupt_after_indexing(docs / "scan.png"):
        report = open_reranker().index(docs)

    assert any("scan.png changed" in note for note in report.notes)
    assert report.prepared == 2


def test_corpus_above_disk_budget_is_partly_prepared_once(open_reranker, tmp_path, monkeypatch):
    pdf_path = write_pdf(tmp_path / "long.pdf", [build_page_text(f"topic {number}") for number in range(60)])
    first_report = open_reranker(disk_gb=0.0002).index(pdf_path)
    reranker = open_reranker(disk_gb=0.0002)
    monkeypatch.setattr(reranker.components.ranker.backend.engine, "run_decoder", None)

    second_report = reranker.index(pdf_path)

    assert first_report.candidates == 60
    assert first_report.pictures == 60
    assert 8 <= first_report.prepared < 60
    assert second_report == first_report


@pytest.fixture
def legacy_ocr_records(docs, cache_directory, monkeypatch):
    """Store the OCR of scan.png and the text of a deleted file as release 0.2.0 did, and make any new OCR fail."""
    ocr_text = "the glacier moves a few metres in each year " * 4
    records = [
        [ocr_text, ""],
        {"digest": Source(docs / "scan.png").digest, "units": [{"text": ocr_text, "tags": " scan", "page": None}]},
        {"digest": "0" * 64, "units": [{"text": "qwertzuiop", "line": 1}]},
    ]
    disk_cache = DiskCache(cache_directory, 10**9)
    for number, record in enumerate(records):
        data = np.frombuffer(json.dumps(record).encode(), np.uint8)
        disk_cache.put(Tier.RECORDS, hash_values(number), {"json": data})
    monkeypatch.setattr(ocr, "recognize_lines", None)


def test_search_reuses_legacy_ocr(open_reranker, docs, legacy_ocr_records):
    result = open_reranker().search("glacier", docs, depth=1)

    assert "few metres" in result[0].snippet


def test_search_removes_legacy_text_of_deleted_file(make_indexing_reranker, docs, cache_directory, legacy_ocr_records):
    make_indexing_reranker().search("glacier", docs, depth=1)

    assert not is_stored(cache_directory, "qwertzuiop")


@pytest.fixture
def indexed_pdf(make_indexing_reranker, tmp_path):
    pdf_path = write_pdf(tmp_path / "a.pdf", [build_page_text("moon"), build_page_text("harbour")])
    make_indexing_reranker().index(pdf_path)
    return pdf_path


def test_index_rejects_database_of_newer_release(make_indexing_reranker, indexed_pdf, cache_directory):
    with closing(sqlite3.connect(cache_directory / INDEX_FILE)) as connection:
        connection.execute("PRAGMA user_version = 99")

    with pytest.raises(StorageError, match="later release"):
        make_indexing_reranker().index(indexed_pdf)


def test_search_continues_with_corrupt_database(make_indexing_reranker, indexed_pdf, cache_directory):
    (cache_directory / INDEX_FILE).write_bytes(b"junk" * 2000)

    result = make_indexing_reranker().search("moon", indexed_pdf)

    assert len(result) == 2
    assert "sightrank cache clear" in result.notes[0]


def test_cache_clear_replaces_corrupt_database(make_indexing_reranker, run_cli, indexed_pdf, cache_directory):
    (cache_directory / INDEX_FILE).write_bytes(b"junk" * 2000)

    cli_result = run_cli("cache", "clear", "--cache-dir", cache_directory)

    assert cli_result.exit_code == 0
    assert make_indexing_reranker().index(indexed_pdf).notes == []
