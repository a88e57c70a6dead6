"""The index holds the embeddings of several encoders."""

from sightrank import on_progress

OTHER_ENCODERS = {"text": "sentence-transformers/all-MiniLM-L6-v2", "picture": None}


def test_second_text_encoder_preserves_embeddings_of_first(make_indexing_reranker, documents_directory):
    rerankers = [make_indexing_reranker(encoders="auto"), make_indexing_reranker(encoders=OTHER_ENCODERS)]
    expected_hits = [reranker.search("museum", documents_directory).hits for reranker in rerankers]

    tasks = []
    with on_progress(lambda task, *_: tasks.append(task)):
        hits = [reranker.search("museum", documents_directory).hits for reranker in rerankers]

    assert hits == expected_hits
    assert "Reading files" not in tasks
