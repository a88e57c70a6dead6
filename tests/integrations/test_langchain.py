"""The LangChain components, inside the real framework."""

import asyncio

import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from samples import build_page_text, write_pdf

from sightrank import pdf_pages
from sightrank.integrations.langchain import SightrankCompressor, SightrankRetriever


@pytest.fixture
def documents(texts):
    return [Document(text, metadata={"index": index}) for index, text in enumerate(texts)]


def load_page(document):
    return pdf_pages(document.metadata["source"], [document.metadata["page"] + 1])[0]


def test_compressor_returns_scored_copies(reranker, texts, documents):
    expected_hits = reranker.rank("red", texts, top_k=2).top(2)

    best_documents = SightrankCompressor(reranker=reranker, top_n=2).compress_documents(documents, "red")

    expected_metadata = [{"index": hit.index, "relevance_score": hit.score} for hit in expected_hits]
    assert [document.metadata for document in best_documents] == expected_metadata
    assert documents[0].metadata == {"index": 0}


def test_async_compressor_equals_sync_compressor(reranker, documents):
    compressor = SightrankCompressor(reranker=reranker, top_n=2)

    expected = compressor.compress_documents(documents, "red")

    assert asyncio.run(compressor.acompress_documents(documents, "red")) == expected


def test_to_candidate_ranks_pdf_pages(reranker, texts, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", texts)
    documents = [Document("", metadata={"source": path, "page": page}) for page in range(3)]

    ranked_documents = SightrankCompressor(reranker=reranker, to_candidate=load_page).compress_documents(
        documents, "red"
    )

    expected_order = reranker.rank("red", pdf_pages(path)).ranked_indices
    assert [document.metadata["page"] for document in ranked_documents] == expected_order


def test_compressor_keeps_best_chunk_of_each_page(default_reranker, slides_path):
    answer = "All about the red bicycle"
    chunks = [(1, "these lines only fill"), (1, answer), (1, "this page"), (0, "the sea"), (2, "moon")]
    documents = [Document(text, metadata={"source": slides_path, "page": page}) for page, text in chunks]
    compressor = SightrankCompressor(reranker=default_reranker, top_n=2, to_candidate=load_page)
    chain = RunnableLambda(lambda query: compressor.compress_documents(documents, query))

    first, second = chain.invoke("red bicycle")

    assert first.page_content == answer
    assert second.metadata["page"] != 1


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_retriever_returns_page_text_in_chain(default_reranker, slides_path, is_async):
    retriever = SightrankRetriever(paths=slides_path.parent, reranker=default_reranker, top_n=1)
    chain = retriever | (lambda documents: documents[0])

    document = asyncio.run(chain.ainvoke("red bicycle")) if is_async else chain.invoke("red bicycle")

    assert document.metadata["page"] == 2
    assert document.page_content == build_page_text("red bicycle").strip()
