"""The example that runs behind a vector database."""

import vector_database


def test_vector_database_example_prints_answer_page_first(default_reranker, slides_path, capsys):
    vector_database.main("red bicycle", slides_path.parent, default_reranker)

    assert "a.pdf, page 2" in capsys.readouterr().out.splitlines()[0]
