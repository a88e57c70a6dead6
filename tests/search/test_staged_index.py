"""A directory is searchable after the first stage, and the later stages give one index in whatever order they run."""

import itertools
import os
import random
import sqlite3
import threading
from collections import Counter
from contextlib import closing, suppress
from functools import partial

import numpy as np
import pytest
from disks import INDEX_FILE, is_stored, limit_file_size, write_files
from index_tables import count_rows
from samples import build_noise_image, build_page_text, encode_image, write_pdf
from scans import build_text_image, forbid_ocr, write_scanned_pdf
from serving import wait_until

from sightrank._util.scheduling import OperationCancelledError, cancel_on_event, use_scheduler
from sightrank.diagnostics import DiagnosticCode
from sightrank.documents.access import FileFilter
from sightrank.documents.pdf import PdfPage
from sightrank.documents.scanning import scan_paths
from sightrank.encoders.models import Encoder, TextEncoder
from sightrank.result import Coverage
from sightrank.search import completion, on_demand, watcher
from sightrank.search.corpus import DirectoryCorpus
from sightrank.search.coverage import find_pending_units
from sightrank.search.service import SearchRequest
from sightrank.search.workload import Workload
from sightrank.storage import recovery
from sightrank.storage.pending import PendingQueue

TOPICS = ("moon", "harbour", "volcano", "desert", "forest", "river", "castle", "market", "garden", "island")
LAYER_TEXT = "The orchard has apples and pears, and these further words make the text layer long enough to be trusted."
STEP_COUNT = 10


@pytest.fixture
def open_reranker(make_reranker, cache_directory):
    """A factory of rerankers that have the default encoders, never run the VLM, and share an index on disk."""
    return partial(make_reranker, cache_dir=cache_directory, effort="low")


@pytest.fixture
def small_share(monkeypatch):
    """Scale the limits down, so that a few files behave as a large directory does: a share is one unit."""
    monkeypatch.setattr(completion, "_MAX_UNITS_TO_FINISH", 0)
    monkeypatch.setattr(completion, "_BASE_SHARE_SECONDS", 0)
    monkeypatch.setattr(completion, "_TEXTLESS_SHARE_SECONDS", 0)
    monkeypatch.setattr(completion, "get_short_batch_size", lambda: 1)
    monkeypatch.setattr(on_demand, "ON_DEMAND_COUNT", 2)


@pytest.fixture
def text_docs(tmp_path):
    return write_files(
        tmp_path / "docs", {f"{index}.txt": f"All about the {name}." for index, name in enumerate(TOPICS)}
    )


@pytest.fixture
def mixed_directory(text_docs):
    """Ten texts, a scan about a boiler, a page with a text layer and the same scan as its artwork, and a photo."""
    build_text_image().save(text_docs / "invoice.png")
    write_scanned_pdf(text_docs / "artwork.pdf", build_text_image(), LAYER_TEXT)
    build_noise_image(0).save(text_docs / "sunflower.png")
    return text_docs


@pytest.fixture
def encoding_counts(monkeypatch):
    """Count how often each text about a topic is embedded."""
    counts = Counter()
    encode = TextEncoder.encode

    def count_encodings(encoder, texts):
        counts.update(text for text in texts if text.startswith("All about"))
        return encode(encoder, texts)

    monkeypatch.setattr(TextEncoder, "encode", count_encodings)
    return counts


def run_search(reranker, query, directory, **options):
    components = reranker.components
    request = SearchRequest(query, DirectoryCorpus(components.index_manager, directory), wait=False, **options)
    return components.search_service.search(request).result


def read_files(reranker, directory):
    return reranker.components.index_manager.update(scan_paths(directory), workload=Workload.NONE)


def get_top_name(result):
    return os.path.basename(result[0].metadata["file"])


@pytest.mark.parametrize(
    ("query", "expected_name"), [("volcano", "2.txt"), ("orchard", "artwork.pdf"), ("sunflower", "sunflower.png")]
)
def test_first_stage_is_searchable_without_models_or_rendering(
    open_reranker, mixed_directory, monkeypatch, query, expected_name
):
    forbid_ocr(monkeypatch)
    monkeypatch.setattr(Encoder, "load", None)
    monkeypatch.setattr(PdfPage, "load", None)

    result = run_search(open_reranker(), query, mixed_directory, is_quick=True)

    assert get_top_name(result) == expected_name
    assert result.coverage == Coverage(pending_ocr_count=3, pending_text_embedding_count=11)


def test_first_search_finishes_small_directory(open_reranker, mixed_directory):
    result = open_reranker().search("boiler warranty", mixed_directory, wait=False)

    assert get_top_name(result) in ("invoice.png", "artwork.pdf")
    assert result.to_dict()["coverage"]["is_complete"]
    assert DiagnosticCode.INCOMPLETE_INDEX not in [diagnostic.code for diagnostic in result.diagnostics]


def test_ranking_has_no_coverage(open_reranker):
    assert open_reranker(encoders="none").rank("moon", ["the moon"]).to_dict()["coverage"] is None


@pytest.mark.usefixtures("small_share")
class TestIncompleteIndex:
    def test_search_embeds_only_share_and_best_matches(self, open_reranker, text_docs, encoding_counts):
        result = open_reranker().search("castle or garden", text_docs, depth=1, wait=False)

        assert set(encoding_counts) == {"All about the moon.", "All about the castle.", "All about the garden."}
        assert result.coverage == Coverage(pending_text_embedding_count=7)
        assert "7 for text embeddings" in result.notes[0]

    def test_embeddings_of_searches_are_kept(self, open_reranker, text_docs, encoding_counts):
        open_reranker().search("castle or garden", text_docs, depth=1, wait=False)

        result = open_reranker().search("castle or garden", text_docs, depth=1)

        assert result.coverage.is_complete
        assert list(encoding_counts.values()) == [1] * len(TOPICS)

    def test_first_order_precedes_on_demand_work(self, open_reranker, text_docs, encoding_counts):
        first_orders = []

        def record_order(response):
            first_orders.append((get_top_name(response.result), response.result[0].score, len(encoding_counts)))

        result = run_search(open_reranker(), "castle", text_docs, depth=1, on_first_order=record_order)

        assert first_orders == [("6.txt", None, 1)]
        assert result[0].score is not None

    def test_unembedded_match_outranks_embedded_units(self, open_reranker, text_docs):
        open_reranker().index(text_docs)
        write_files(text_docs, {"a.txt": "Unrelated words.", "b.txt": "The lighthouse keeps its own time."})

        result = open_reranker().search("lighthouse", text_docs, depth=1, wait=False)

        assert get_top_name(result) == "b.txt"

    @pytest.mark.parametrize("query", ["orchard boiler", "invoice boiler"], ids=["text layer", "file name"])
    def test_ranked_unit_gets_its_ocr(self, open_reranker, mixed_directory, query):
        for name in ("a.png", "b.png"):  # the share takes the first of these
            build_noise_image(ord(name[0])).save(mixed_directory / name)

        result = open_reranker().search(query, mixed_directory, depth=1, wait=False)

        assert "boiler" in result.candidates[0].content.extracted_text.text
        assert result.coverage.pending_ocr_count == 3

    def test_retriever_notices_work_of_another_connection(self, open_reranker, mixed_directory):
        reranker = open_reranker()
        reranker.search("moon", mixed_directory, depth=1, wait=False)
        other_reranker = open_reranker()
        other_reranker.index(mixed_directory)

        for query in ("Burg", "boiler warranty"):
            expected = other_reranker.search(query, mixed_directory, depth=2)
            assert reranker.search(query, mixed_directory, depth=2, wait=False).hits == expected.hits

    def test_search_answers_when_embeddings_cannot_be_stored(self, open_reranker, text_docs, monkeypatch):
        reranker = open_reranker()
        reranker.search("moon", text_docs, depth=1, wait=False)
        monkeypatch.setattr(SearchRequest, "workload", Workload.NONE)  # as under a server, which has no share

        with limit_file_size(100):
            result = reranker.search("castle", text_docs, depth=1, wait=False)

        assert get_top_name(result) == "6.txt"
        assert "not in the index" in result.notes[0]

    def test_forget_removes_pending_units(self, open_reranker, mixed_directory, cache_directory):
        reranker = open_reranker()
        reranker.search("orchard", mixed_directory, depth=1, wait=False)

        reranker.forget(mixed_directory)

        assert count_rows(cache_directory, "pending") == 0
        assert not is_stored(cache_directory, "orchard")
        assert not is_stored(cache_directory, "boiler")


def test_repair_keeps_pending_stages(open_reranker, mixed_directory, cache_directory):
    reranker = open_reranker()
    read_files(reranker, mixed_directory)
    row_count = count_rows(cache_directory, "pending")

    recovery.repair(reranker.components.store.database)

    assert count_rows(cache_directory, "pending") == row_count == 14


def test_embedding_of_replaced_text_is_discarded(open_reranker, tmp_path):
    path = write_scanned_pdf(tmp_path / "artwork.pdf", build_text_image(), LAYER_TEXT)
    reranker = open_reranker()
    listing = read_files(reranker, path)
    (unit_id,) = find_pending_units(listing).text_ids.tolist()
    provisional_digest = listing.index.read_unit(unit_id).text_digest
    open_reranker(encoders="none").index(path)

    PendingQueue(listing.index).complete_embeddings("text", [(unit_id, provisional_digest, np.ones(4))])

    assert find_pending_units(listing).text_ids.tolist() == [unit_id]


def test_image_that_fails_in_later_stage_is_skipped(open_reranker, text_docs):
    image_bytes = encode_image(build_text_image())
    (text_docs / "truncated.png").write_bytes(image_bytes[: len(image_bytes) // 2])

    results = [open_reranker(encoders="none").search("moon", text_docs) for _ in range(2)]

    assert results[0].notes == results[1].notes
    assert results[0].notes[0].startswith(f"Skipped: {text_docs / 'truncated.png'}")
    assert results[0].coverage.is_complete


def test_low_effort_never_calls_vlm(open_reranker, mixed_directory, monkeypatch):
    reranker = open_reranker()
    backend_type = type(reranker.components.ranker.backend)
    for method_name in ("prepare", "has_image_embeddings"):
        monkeypatch.setattr(backend_type, method_name, None)

    report = reranker.index(mixed_directory)
    result = reranker.search("sunflower", mixed_directory)

    assert (report.pictures, report.preparable, report.prepared) == (3, 0, 0)
    assert result.forward_passes == 0


class TestWatcher:
    @pytest.fixture
    def corpus(self, open_reranker, text_docs, monkeypatch, small_share):
        monkeypatch.setattr(watcher, "_MIN_INTERVAL_SECONDS", 0.02)
        components = open_reranker().components
        corpus = watcher.Watcher(components.index_manager, components.search_service, text_docs, FileFilter())
        yield corpus
        corpus.stop()

    def test_waiting_search_gets_complete_index(self, corpus, text_docs):
        corpus.start(cancel_on_event)
        wait_until(lambda: corpus.progress_percent == 100)
        write_files(text_docs, {f"new {topic}.txt": f"More on the {topic}." for topic in TOPICS})

        result = corpus.service.search(SearchRequest("more on the castle", corpus, depth=1)).result

        assert get_top_name(result) == "new castle.txt"
        assert result.coverage.is_complete

    def test_progress_advances_across_scans(self, corpus, monkeypatch):
        percents = []
        monkeypatch.setattr(watcher, "_MIN_STAGE_SECONDS", 0)
        monkeypatch.setattr(watcher, "_IDLE_SCAN_FACTOR", 0)
        monkeypatch.setattr(watcher, "_BUSY_SCAN_FACTOR", 0)
        monkeypatch.setattr(watcher, "get_short_batch_size", lambda: 1)

        def record_percent(stop_event):
            percents.append(corpus.progress_percent)
            return cancel_on_event(stop_event)

        corpus.start(record_percent)
        wait_until(lambda: corpus.progress_percent == 100)

        assert percents == sorted(percents)
        assert len(set(percents) - {0, 100}) >= 4

    def test_later_stages_wait_for_running_search(self, corpus, monkeypatch):
        paused_event = threading.Event()
        wait_for_searches = watcher.SearchActivity.wait_for_searches

        def report_pause(activity, stop_event):
            paused_event.set()
            wait_for_searches(activity, stop_event)

        monkeypatch.setattr(watcher.SearchActivity, "wait_for_searches", report_pause)
        monkeypatch.setattr(watcher, "_FIRST_SCAN_TIMEOUT_SECONDS", 0)
        with corpus.open_listing(FileFilter(), Workload.SHARE):
            corpus.start(cancel_on_event)
            wait_until(paused_event.is_set)
            corpus.service.search(SearchRequest("moon", corpus, wait=False, is_quick=True))

            assert corpus.get_coverage() == Coverage(pending_text_embedding_count=9)
            assert corpus.count_incomplete_files() == 9
        wait_until(lambda: corpus.get_coverage().is_complete)


def read_index_content(cache_directory):
    """Return every row that a search depends on, by file path and unit number instead of by id."""
    join = "FROM files JOIN {} ON {} >> 20 = document"
    queries = [
        f"SELECT path, terms_content.id % 1048576, c0 {join.format('terms_content', 'terms_content.id')}",
        f"SELECT path, units.id % 1048576, length, fields {join.format('units', 'units.id')}",
        f"SELECT path, unit % 1048576, role, space, vectors {join.format('embeddings', 'unit')}",
        "SELECT path, failure, unread FROM files LEFT JOIN documents ON documents.id = document",
    ]
    with closing(sqlite3.connect(cache_directory / INDEX_FILE)) as connection:
        return [sorted(connection.execute(query)) for query in queries]


def cancel_at_yield_point(yield_count):
    """Return a context manager that cancels its block at yield point number `yield_count`."""
    counter = itertools.count()

    def raise_at_count():
        if next(counter) >= yield_count:
            raise OperationCancelledError

    return use_scheduler(raise_at_count)


def change_random_file(rng, directory):
    path = directory / f"changing {rng.randrange(2)}"
    match rng.randrange(5):
        case 0:
            path.with_suffix(".txt").write_text(f"Notes on the {rng.choice(TOPICS)}.")
        case 1:
            write_pdf(path.with_suffix(".pdf"), [build_page_text(rng.choice(TOPICS)), "", "A title"])
        case 2:  # two scanned pages, whose OCR gives the document's opening terms
            first_page = build_text_image()
            first_page.save(path.with_suffix(".tiff"), save_all=True, append_images=[build_noise_image(1)])
        case 3:
            path.with_suffix(".png").write_bytes((directory / "invoice.png").read_bytes())
        case 4:
            rng.choice(sorted(directory.glob("*.txt"))).unlink()


@pytest.mark.usefixtures("small_share")
@pytest.mark.parametrize("seed", range(2))
def test_finished_index_is_independent_of_history(open_reranker, mixed_directory, cache_directory, tmp_path, seed):
    rng = random.Random(seed)
    reranker = open_reranker()
    rerankers = [reranker, reranker, open_reranker(), open_reranker(encoders="none")]
    for _ in range(STEP_COUNT):
        change_random_file(rng, mixed_directory)
        query = rng.choice([*TOPICS, "orchard", "invoice", "changing"])
        with suppress(OperationCancelledError), cancel_at_yield_point(rng.choice([3, 10, 25, 1000])):
            rng.choice(rerankers).search(query, mixed_directory, depth=2, wait=rng.random() < 0.2)

    fresh_reranker = open_reranker(cache_dir=tmp_path / "fresh")
    for query in ("boiler warranty", "Burg"):
        expected = fresh_reranker.search(query, mixed_directory)
        result = reranker.search(query, mixed_directory)
        assert (result.hits, result.notes) == (expected.hits, expected.notes)
    assert read_index_content(cache_directory) == read_index_content(tmp_path / "fresh")
