"""A link and its target are each parsed by the extension of their path."""

from disks import join_snippets, write_files


def test_target_is_not_parsed_by_extension_of_indexed_link(make_indexing_reranker, tmp_path):
    write_files(tmp_path, {"page.html": "<p>Tides <b>rise</b>.</p>"})
    (tmp_path / "page.txt").symlink_to("page.html")

    link_result = make_indexing_reranker().search("tides", tmp_path / "page.txt")
    target_result = make_indexing_reranker().search("tides", tmp_path / "page.html")

    assert "<b>" in join_snippets(link_result)
    assert join_snippets(target_result) == "Tides rise."
