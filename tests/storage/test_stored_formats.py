"""Everything that earlier commits wrote to tests/stored opens, and is reused without being computed again.

These tests observe only the documented API and the files on disk, so they hold across any renaming of the code.
test_migrations.py covers the special cases of index format 1.
"""

import json
import os
import shutil
import sqlite3
from contextlib import chdir, closing, contextmanager
from pathlib import Path

import pytest
import safetensors.numpy
import torch
from stored.workspace import (
    ENCODERS,
    QUERY,
    STORED_DIRECTORY,
    copy_inputs,
    list_candidates,
    open_reranker,
    pin_modification_times,
)

from sightrank import Handle, Reranker, pdf_pages

INDEX_PATH = Path("cache/index-v1/index.sqlite")
ARRAY_CACHE_DIRECTORY = Path("cache/store-v1")
STATE_FILE_NAME = "training.safetensors"
STATE_METADATA_KEY = "state-1"
UNIT_ID_BITS = 20  # a unit's id is its document's id, followed by its number in this many bits
SCORE_TOLERANCE = 1e-3  # relative; CPUs differ in their float32 kernels

# Release 0.3.0 dropped a table's empty cells, so a file whose stored text may come from a table is parsed once more.
# The parsers of Word, OpenDocument and spreadsheet files left " | " in such text. Those of these types left no trace.
FILES_WITH_CELL_SEPARATORS = {"empty-cell.csv", "prices.xlsx", "stock.csv", "table-and-scan.docx"}
FILES_WITH_UNMARKED_TABLES = {"message.eml", "page.html", "talk.pptx"}
REPARSED_FILES = FILES_WITH_CELL_SEPARATORS | FILES_WITH_UNMARKED_TABLES
ALL_FILES = {path.name for path in (STORED_DIRECTORY / "inputs/documents").iterdir()}


def approximate(scores):
    return pytest.approx(scores, rel=SCORE_TOLERANCE)


def read_json(path):
    return json.loads(Path(path).read_text())


def execute_sql(statement, *parameters):
    with closing(sqlite3.connect(INDEX_PATH)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def list_path_tables():
    """Return the tables that hold a path and its file state. Index format 1 has no table of origins."""
    rows = execute_sql("SELECT name FROM sqlite_schema WHERE name IN ('files', 'origins')")
    return [name for (name,) in rows]


def record_file_states():
    """Store each document's current size, times and inode, so that the index regards the file as unchanged."""
    for table in list_path_tables():
        for path in Path("documents").resolve().iterdir():
            status = path.stat()
            state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
            execute_sql(f"UPDATE {table} SET state = ? WHERE path = ?", state, os.fsencode(path))


def relocate_index(old_directory):
    """Give the index the paths and file states that it would have if it had been written in the current directory."""
    columns = [(table, "path") for table in ["folders", *list_path_tables()]]
    if execute_sql("SELECT 1 FROM pragma_table_info('files') WHERE name = 'target'"):
        columns.append(("files", "target"))
    for table, column in columns:
        statement = f"UPDATE {table} SET {column} = CAST(replace(CAST({column} AS TEXT), ?, ?) AS BLOB)"
        execute_sql(statement, old_directory, str(Path.cwd()))
    record_file_states()


def corrupt_files_undetectably(file_names):
    """Replace the files' content and record their new state. Reading one again would change its rows."""
    for name in file_names:
        Path("documents", name).write_text("corrupt")
    record_file_states()


def read_documents():
    """Return each indexed file's document id, document key and units, by file name. A new parse changes the id."""
    documents = {}
    query = "SELECT path, document, key FROM files LEFT JOIN documents ON documents.id = document"
    for path, document_id, key in execute_sql(query):
        units = execute_sql(f"SELECT fields FROM units WHERE id >> {UNIT_ID_BITS} = ? ORDER BY id", document_id)
        documents[Path(os.fsdecode(path)).name] = {"id": document_id, "key": key, "units": units}
    return documents


def find_changed_files(old_documents):
    new_documents = read_documents()
    assert new_documents.keys() == old_documents.keys() == ALL_FILES
    return {name for name in ALL_FILES if new_documents[name] != old_documents[name]}


def replace_stored_ocr_word(old_word, new_word):
    """Edit OCR's stored results. `new_word` is in no image, so it appears only where such a result is reused."""
    statement = "UPDATE records SET value = replace(value, ?, ?) WHERE instr(value, ?) RETURNING key"
    assert execute_sql(statement, old_word, new_word, old_word)


def list_cache_entries(tier="*"):
    """Return each entry's inode by its path. An entry that is computed again is written to a new inode."""
    return {path: path.stat().st_ino for path in ARRAY_CACHE_DIRECTORY.glob(f"{tier}/*.safetensors")}


def read_journals():
    return {path.name: path.read_bytes() for path in Path("report").glob("journal-*")}


def read_training_state(adapter_directory):
    """Return the metadata and the arrays of tune's state."""
    path = Path(adapter_directory, STATE_FILE_NAME)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = json.loads(file.metadata()[STATE_METADATA_KEY])
    return metadata, safetensors.numpy.load_file(path)


@contextmanager
def record_model_calls():
    """Yield a list that receives the class name of every torch module that runs."""
    class_names = []

    def record_call(module, _inputs):
        class_names.append(type(module).__name__)

    with torch.nn.modules.module.register_module_forward_pre_hook(record_call):
        yield class_names


def index_documents():
    with open_reranker(cache_dir="cache") as reranker:
        return reranker.index("documents", prepare=False)


def record_indexing_model_calls():
    """Index the documents whose text no release has changed, and return the torch modules that ran."""
    with open_reranker(cache_dir="cache") as reranker:
        reranker.fetch()  # loading an encoder runs it on probe inputs
        with record_model_calls() as model_calls:
            reranker.index("documents", prepare=False, exclude=["empty-cell.csv"])
    return model_calls


@pytest.fixture(scope="module")
def loaded_encoders(tmp_path_factory):
    """Keep the tiny encoders loaded, so that all rerankers share them and each is probed only once."""
    directory = tmp_path_factory.mktemp("inputs")
    copy_inputs(directory)
    with chdir(directory):
        reranker = open_reranker()
        reranker.fetch()
    with reranker:
        yield


@pytest.fixture
def restore_release(tmp_path, monkeypatch, loaded_encoders):
    """Return a function that copies a release's directory, enters the copy, and returns its expected values."""

    def restore(name):
        directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path.resolve() / "stored")
        copy_inputs(directory)
        monkeypatch.chdir(directory)
        expected = read_json("expected.json")
        relocate_index(expected["directory"])
        return expected

    return restore


@pytest.fixture
def run_tune(run_cli):
    """Return a function that resumes tune on the stored model."""

    def run(source, adapter_directory, step_count, *flags):
        return run_cli("tune", source, "--out", adapter_directory, "--steps", step_count, "--model", "model", *flags)

    return run


@pytest.mark.parametrize("release_name", ["0.3.0", "index-2"])
class TestReleasesSince030:
    @pytest.fixture(autouse=True)
    def expected(self, restore_release, release_name):
        return restore_release(release_name)

    def test_calibration_gives_recorded_scores(self, expected):
        result = open_reranker(calibration="calibration.json").rank(QUERY, list_candidates())
        assert expected["calibration"] != approximate(expected["plain"])
        assert result.scores == approximate(expected["calibration"])

    def test_handles_give_recorded_scores_without_their_files(self, expected):
        shutil.rmtree("documents")
        handles = [Handle(key) for key in expected["handles"]]
        result = open_reranker(cache_dir="cache", calibration="calibration.json").rank(QUERY, handles)
        assert result.scores == approximate(expected["calibration"])

    def test_prepare_returns_recorded_handle_keys(self, expected):
        handles = open_reranker(cache_dir="cache").prepare(list_candidates())
        assert [handle.key for handle in handles] == expected["handles"]

    @pytest.mark.parametrize("tier", ["prefixes", "features", "vectors"])
    def test_cached_arrays_are_hits(self, tier):
        if tier == "features":  # they are looked up only after a miss of the prefix
            shutil.rmtree(ARRAY_CACHE_DIRECTORY / "prefixes")
        entries = list_cache_entries(tier)
        open_reranker(cache_dir="cache", calibration="calibration.json").rank(QUERY, list_candidates())
        assert entries
        assert list_cache_entries(tier) == entries

    def test_stored_ocr_text_is_reused(self):
        replace_stored_ocr_word("glacier", "volcano")
        (hit,) = open_reranker(cache_dir="cache").rank("volcano", [Path("documents/scan.png")])
        assert "volcano" in hit.snippet

    def test_journal_resumes_without_new_entry(self):
        journals = read_journals()
        old_report = read_json("report/report.json")
        report = open_reranker().evaluate("set", "report")
        assert read_journals() == journals
        assert report["evidence"]["inputs_digest"] == old_report["evidence"]["inputs_digest"]
        assert report["failures"] == 0

    def test_search_returns_recorded_hits(self, expected):
        reranker = open_reranker(cache_dir="cache", calibration="calibration.json")
        result = reranker.search(QUERY, "documents", depth=32)
        hits = {hit.id: {"snippet": hit.snippet, "metadata": hit.metadata} for hit in result}
        changed_id = "documents/empty-cell.csv"  # release 0.3.0 dropped its empty cell
        assert hits == expected["hits"] | {changed_id: hits[changed_id]}

    def test_document_keys_are_unchanged(self, expected):
        old_keys = {name: document["key"] for name, document in read_documents().items()}
        execute_sql("UPDATE files SET state = ''")  # as after a copy: each file is hashed, and looked up by its key
        assert index_documents().candidates == expected["candidate_count"]
        assert {name: document["key"] for name, document in read_documents().items()} == old_keys

    def test_unchanged_content_is_not_embedded_again(self):
        assert not record_indexing_model_calls()

    def test_new_content_is_embedded(self):
        """Act as the control for test_unchanged_content_is_not_embedded_again."""
        Path("documents/hours.txt").write_text("The museum is closed.")
        assert record_indexing_model_calls()


class TestIndexFormat2:
    def test_no_file_is_read_again(self, restore_release):
        expected = restore_release("index-2")
        corrupt_files_undetectably(ALL_FILES)
        documents = read_documents()
        assert index_documents().candidates == expected["candidate_count"]
        assert not find_changed_files(documents)

    def test_repair_before_migration_keeps_documents(self, restore_release, run_cli):
        restore_release("index-2")
        documents = read_documents()
        assert run_cli("cache", "repair", "--cache-dir", "cache").exit_code == 0
        assert not find_changed_files(documents)


class TestIndexFormat3:
    def test_pending_stages_finish_without_new_parse(self, restore_release):
        restore_release("index-3")
        old_ids = {name: document["id"] for name, document in read_documents().items()}
        expected_hits = read_json(STORED_DIRECTORY / "index-2/expected.json")["hits"]
        assert execute_sql("SELECT 1 FROM pending")

        result = open_reranker(cache_dir="cache", effort="low").search(QUERY, "documents", depth=32)

        assert result.coverage.is_complete
        assert {name: document["id"] for name, document in read_documents().items()} == old_ids
        assert {hit.id: hit.metadata for hit in result} == {key: hit["metadata"] for key, hit in expected_hits.items()}
        assert "glacier" in next(hit.snippet for hit in result if hit.id == "documents/scan.png")


class TestRelease030:
    @pytest.fixture(autouse=True)
    def expected(self, restore_release):
        return restore_release("0.3.0")

    def test_only_files_that_may_hold_tables_are_read_again(self):
        corrupt_files_undetectably(ALL_FILES - REPARSED_FILES)
        documents = read_documents()
        index_documents()
        assert find_changed_files(documents) == REPARSED_FILES

    def test_files_that_may_hold_tables_are_read_again_only_once(self):
        index_documents()
        corrupt_files_undetectably(ALL_FILES)
        documents = read_documents()
        index_documents()
        assert not find_changed_files(documents)

    def test_second_parse_changes_only_table_with_empty_cell(self):
        old_documents = read_documents()
        index_documents()
        new_documents = read_documents()
        changed_files = {name for name in ALL_FILES if new_documents[name]["units"] != old_documents[name]["units"]}
        assert changed_files == {"empty-cell.csv"}

    def test_second_parse_reuses_ocr_text_of_embedded_scan(self):
        replace_stored_ocr_word("lighthouse", "windbreak")
        index_documents()
        assert "windbreak" in str(read_documents()["table-and-scan.docx"]["units"])

    @pytest.mark.parametrize("adapter_name", ["adapter", "pages-adapter"])
    def test_adapter_gives_recorded_scores(self, expected, adapter_name):
        expected_scores = expected[adapter_name]["scores"]
        assert expected_scores != approximate(expected["plain"])
        assert open_reranker(adapter=adapter_name).rank(QUERY, list_candidates()).scores == approximate(expected_scores)

    @pytest.mark.parametrize(
        ("adapter_name", "source", "encoders"),
        [("adapter", "set", ENCODERS), ("pages-adapter", "docs", "none")],
        ids=["labelled", "synthetic"],
    )
    def test_tune_resumes_to_recorded_weights(self, expected, run_tune, adapter_name, source, encoders):
        record = json.loads(run_tune(source, adapter_name, 3, "--json", "--encoders", encoders).stdout)
        _, arrays = read_training_state(adapter_name)
        assert record["steps"] == 3
        assert not record["notes"]
        assert arrays["weights/head.bias"] == pytest.approx(expected[adapter_name]["resumed_head_bias"], rel=1e-2)


class TestRelease020:
    @pytest.fixture(autouse=True)
    def expected(self, tmp_path, monkeypatch):
        monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY / "0.2.0", tmp_path / "stored"))
        pin_modification_times(Path("model"))
        return read_json("expected.json")

    @pytest.fixture
    def handles(self, expected):
        return [Handle(key) for key in expected["handles"]]

    @pytest.fixture
    def outdated_state(self):
        """Return the bytes of a state whose digest covers other examples than this release's synthetic queries."""
        metadata, arrays = read_training_state("pages-adapter")
        metadata["settings"] = "0" * 64
        path = Path("pages-adapter", STATE_FILE_NAME)
        safetensors.numpy.save_file(arrays, path, {STATE_METADATA_KEY: json.dumps(metadata)})
        return path.read_bytes()

    @staticmethod
    def open_reranker(**options):
        """Open the model with the default encoders, as a user of 0.2.0 would after upgrading."""
        return Reranker("model", dtype="float32", detail=128, **options)

    def open_cached_reranker(self):
        return self.open_reranker(cache_dir="cache", calibration="calibration.json")

    def test_handles_give_recorded_scores_without_their_files(self, expected, handles):
        shutil.rmtree("docs")
        assert self.open_cached_reranker().rank(QUERY, handles).scores == approximate(expected["calibration"])

    def test_records_move_out_of_array_cache(self, handles):
        self.open_cached_reranker().rank(QUERY, handles)
        assert not (ARRAY_CACHE_DIRECTORY / "records").exists()

    def test_handles_are_scored_under_current_default_weights(self, handles):
        """Those weights use an image embedding, which the photo's handle does not have."""
        shutil.rmtree("docs")
        assert None not in self.open_reranker(cache_dir="cache").rank(QUERY, handles).scores

    @pytest.mark.parametrize(
        ("name", "options"),
        [
            ("calibration", {"calibration": "calibration.json"}),
            ("adapter", {"adapter": "adapter"}),
            ("pages-adapter", {"adapter": "pages-adapter"}),
        ],
    )
    def test_calibration_or_adapter_gives_recorded_scores(self, expected, name, options):
        candidates = [*pdf_pages("docs/a.pdf", [1, 2]), Path("photo.png"), "a text on the harbour"]
        assert expected[name] != approximate(expected["plain"])
        assert self.open_reranker(**options).rank(QUERY, candidates).scores == approximate(expected[name])

    def test_journal_resumes_without_running_vlm(self):
        reranker = self.open_reranker()
        with record_model_calls() as model_calls:
            assert reranker.evaluate("set", "report")["failures"] == 0
        assert not model_calls

    def test_journal_gives_recorded_report_under_weights_of_its_release(self):
        old_report = read_json("report/report.json")
        old_run = Path("report/reranked.run").read_text()
        weights = read_json(STORED_DIRECTORY / "inputs/weights-of-0.2.0.json") | {"model": "model"}
        Path("weights.json").write_text(json.dumps(weights))
        reranker = self.open_reranker(calibration="weights.json")

        with record_model_calls() as model_calls:
            report = reranker.evaluate("set", "report")

        assert not model_calls
        assert report["reranked"] == pytest.approx(old_report["reranked"])
        assert report["ece"] == pytest.approx(old_report["ece"])
        assert Path("report/reranked.run").read_text() == old_run

    def test_tune_resumes_to_recorded_weights(self, expected, run_tune):
        record = json.loads(run_tune("set", "adapter", 5, "--json").stdout)
        _, arrays = read_training_state("adapter")
        assert record["steps"] == 5
        assert not record["notes"]
        assert arrays["weights/head.bias"] == pytest.approx(expected["head"], rel=1e-2)
        tuned_result = self.open_reranker(adapter="adapter").rank(QUERY, ["a"])
        assert tuned_result.features != self.open_reranker().rank(QUERY, ["a"]).features

    def test_tune_resumes_on_other_synthetic_queries_after_backup(self, outdated_state, run_tune):
        outcome = run_tune("docs", "pages-adapter", 3, "--encoders", "none")
        metadata, _ = read_training_state("pages-adapter")
        assert outcome.exit_code == 0
        assert "with other examples" in outcome.stderr
        assert metadata["step"] == 3
        assert Path("pages-adapter/step-2", STATE_FILE_NAME).read_bytes() == outdated_state
        assert len(self.open_reranker(adapter="pages-adapter/step-2").rank(QUERY, ["a"])) == 1

    @pytest.mark.usefixtures("outdated_state")
    def test_resumed_run_rejects_another_seed(self, run_tune):
        run_tune("docs", "pages-adapter", 2, "--encoders", "none")
        outcome = run_tune("docs", "pages-adapter", 3, "--encoders", "none", "--seed", 1)
        assert "other data or settings" in outcome.stderr

    def test_forgetting_unknown_file_removes_no_cache_entry(self):
        self.open_cached_reranker().forget("no such file")
        assert list_cache_entries("prefixes")
        assert list_cache_entries("features")

    def test_forget_removes_prefixes_that_name_no_file(self):
        self.open_cached_reranker().forget("photo.png")
        assert not list_cache_entries("prefixes")

    def test_forget_preserves_handles_of_other_files(self, expected, handles):
        reranker = self.open_cached_reranker()
        reranker.forget("photo.png")
        assert reranker.rank(QUERY, handles[:1]).scores == approximate(expected["calibration"][:1])

    def test_forgetting_every_file_removes_all_features(self):
        reranker = self.open_cached_reranker()
        reranker.forget("photo.png")
        reranker.forget("docs")
        assert not list_cache_entries("features")
