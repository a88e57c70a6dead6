"""Searching files whose names have spaces and accents, with queries in other scripts."""

import pytest
from samples import build_page_text, write_pdf


@pytest.fixture(scope="module")
def document_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("documents") / "Mes données"
    directory.mkdir()
    (directory / "año 2.txt").write_text("東京の人口について", encoding="utf-8")
    (directory / "Отчёт.md").write_text("Население Москвы", encoding="utf-8")
    write_pdf(directory / "résumé final.PDF", [build_page_text("café")])
    return directory


@pytest.fixture(scope="module")
def search_reranker(make_reranker):
    return make_reranker()


@pytest.mark.parametrize(
    ("query", "expected_file_name"),
    [("東京", "año 2.txt"), ("москвы", "Отчёт.md"), ("CAFE", "résumé final.PDF")],
    ids=["japanese", "russian", "unaccented"],
)
def test_search_finds_file_with_non_ascii_name(search_reranker, document_directory, query, expected_file_name):
    result = search_reranker.search(query, document_directory, depth=1)

    assert result[0].metadata["file"] == str(document_directory / expected_file_name)
