"""A damaged index is repaired without changing a result or losing a handle."""

import shlex
import sqlite3
from contextlib import closing

import pytest
from disks import INDEX_FILE, join_snippets, write_files
from serving import run_serve_command, search_snippets, wait_until

PAGE_BYTES = 4096


def execute_sql(cache_directory, statement, *parameters):
    with closing(sqlite3.connect(cache_directory / INDEX_FILE)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def find_offset(cache_directory, text):
    return (cache_directory / INDEX_FILE).read_bytes().index(text.encode())


def overwrite_index(cache_directory, offset, data):
    with (cache_directory / INDEX_FILE).open("r+b") as file:
        file.seek(offset)
        file.write(data)


def zero_page(cache_directory, offset):
    """Overwrite the page that contains `offset` with zeros."""
    overwrite_index(cache_directory, offset - offset % PAGE_BYTES, bytes(PAGE_BYTES))


def zero_root_page(cache_directory, table):
    ((page_number,),) = execute_sql(cache_directory, "SELECT rootpage FROM sqlite_schema WHERE name = ?", table)
    zero_page(cache_directory, (page_number - 1) * PAGE_BYTES)


def has_damage_note(result):
    return any("damaged" in note for note in result.notes)


@pytest.fixture
def search_museum(make_indexing_reranker, documents_directory):
    """Return a function that searches with a new reranker, so that it reads the index from disk."""
    return lambda **options: make_indexing_reranker(**options).search("museum", documents_directory)


@pytest.mark.parametrize("data", [bytes(8), b"\xff" * 8, b"sunshine"], ids=["zeros", "invalid UTF-8", "other text"])
def test_search_reparses_damaged_passage(search_museum, cache_directory, data):
    expected = search_museum()
    overwrite_index(cache_directory, find_offset(cache_directory, "museum opens"), data)

    result = search_museum()

    assert result.hits == expected.hits
    assert result.notes == expected.notes


def test_server_reparses_damaged_passage(run_cli, make_indexing_reranker, documents_directory, cache_directory):
    make_indexing_reranker().index(documents_directory, prepare=False)
    overwrite_index(cache_directory, find_offset(cache_directory, "museum opens"), bytes(8))

    with run_serve_command(run_cli, documents_directory, "--cache-dir", cache_directory) as client:
        wait_until(lambda: "The museum opens at nine." in search_snippets(client, "museum"))
        execute_sql(cache_directory, "UPDATE units SET fields = replace(fields, 'nine', 'noon')")

        assert "The museum opens at nine." in search_snippets(client, "museum")


def test_repair_preserves_handles(make_indexing_reranker, search_museum, cache_directory):
    handles = make_indexing_reranker().prepare(["A prepared passage."])
    search_museum()
    zero_root_page(cache_directory, "units")

    result = search_museum()

    assert not has_damage_note(result)
    assert join_snippets(make_indexing_reranker().rank("passage", handles)) == "A prepared passage."


class TestDamagedHandles:
    @pytest.fixture(autouse=True)
    def handles(self, make_indexing_reranker, search_museum, cache_directory):
        """Prepare handles, then damage the units and the page that holds the middle handle."""
        texts = [f"Passage {number}. " + "filler " * 100 for number in range(20)]
        handles = make_indexing_reranker().prepare(texts)
        search_museum()
        zero_root_page(cache_directory, "units")
        zero_page(cache_directory, find_offset(cache_directory, "Passage 10."))
        return handles

    def test_search_reports_damage_instead_of_repairing(self, search_museum, cache_directory):
        result = search_museum()

        assert len(result) == 2
        assert f"{cache_directory / INDEX_FILE} is damaged" in result.notes[0]

    def test_suggested_command_preserves_intact_handles(self, search_museum, make_indexing_reranker, run_cli, handles):
        suggested_command = search_museum().notes[0].split("`")[1]

        outcome = run_cli(*shlex.split(suggested_command)[1:])

        assert outcome.exit_code == 0
        assert not has_damage_note(search_museum())
        assert len(make_indexing_reranker().rank("passage", [handles[0], handles[-1]])) == 2


def test_no_zeroed_page_changes_search_result(make_indexing_reranker, documents_directory, cache_directory):
    def search_hits():
        return make_indexing_reranker().search("museum room 3", documents_directory, depth=3).hits

    texts_by_path = {f"{number}.txt": f"Room {number} of the museum. " * 30 for number in range(8)}
    write_files(documents_directory, texts_by_path)
    expected_hits = search_hits()
    intact_bytes = (cache_directory / INDEX_FILE).read_bytes()

    for offset in range(0, len(intact_bytes), PAGE_BYTES):
        (cache_directory / INDEX_FILE).write_bytes(intact_bytes)
        zero_page(cache_directory, offset)
        assert search_hits() == expected_hits, f"offset={offset}"


def test_index_repairs_posting_lists(make_indexing_reranker, search_museum, documents_directory, cache_directory):
    expected = search_museum()
    with closing(sqlite3.connect(cache_directory / INDEX_FILE)) as connection, connection:
        connection.execute("INSERT INTO terms (terms) VALUES ('optimize')")
        connection.execute("UPDATE terms_data SET block = zeroblob(length(block)) WHERE id > 10")

    make_indexing_reranker().index(documents_directory, prepare=False)

    assert execute_sql(cache_directory, "PRAGMA integrity_check") == [("ok",)]
    assert search_museum().hits == expected.hits


def test_search_recomputes_damaged_embedding(search_museum, cache_directory):
    expected = search_museum(encoders="auto")
    execute_sql(cache_directory, "UPDATE embeddings SET vectors = zeroblob(length(vectors))")

    result = search_museum(encoders="auto")

    assert result.hits == expected.hits
