"""A LangChain document compressor and retriever."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sightrank._util.disk import get_user_cache_directory
from sightrank.documents.inputs import Candidate, MultimodalInput
from sightrank.errors import require_extra
from sightrank.integrations.common import Chunk, rank_chunks, read_hit_texts
from sightrank.integrations.images import check_no_image_reference, decode_image, is_encoded_image
from sightrank.reranker import Reranker
from sightrank.result import RerankResult
from sightrank.scoring.effort import EffortName

with require_extra("langchain"):
    from langchain_core.documents import BaseDocumentCompressor, Document
    from langchain_core.retrievers import BaseRetriever
    from pydantic import ConfigDict, Field


def _convert_document(document: Document) -> Candidate:
    """Return `page_content` as text, or as an image if it is one in base64, as multimodal vector stores keep it."""
    text = document.page_content
    name = f"Document {document.id}" if document.id else "A document"
    if is_encoded_image(text):
        return MultimodalInput(images=[decode_image(text, name)])
    if not text.strip():
        check_no_image_reference(document.metadata, name, "d.metadata")
    return MultimodalInput(text)


class SightrankCompressor(BaseDocumentCompressor):
    """A compressor that returns copies of the best documents, each with `relevance_score` in its metadata.

    Attributes:
        reranker: The models. The default is `Reranker()`.
        top_n: The maximum number of documents to return.
        min_relevance: The minimum relevance of a returned document.
        effort: As for `Reranker.rank`. The default is the reranker's.
        to_candidate: Returns what is ranked for a document. The default is its `page_content`.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    reranker: Reranker = Field(default_factory=Reranker, exclude=True)
    top_n: int = 5
    min_relevance: float = 0
    effort: EffortName | None = None
    # A document's metadata may name any file, so opening one is the caller's choice.
    to_candidate: Callable[[Document], Candidate] = _convert_document

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Any = None
    ) -> Sequence[Document]:
        """Return the best of `documents` for `query`, best first."""
        chunks = [Chunk(self.to_candidate(document), document.page_content) for document in documents]
        best = rank_chunks(self.reranker, MultimodalInput(query), chunks, self.top_n, self.min_relevance, self.effort)
        best_documents = []
        for index, hit in best:
            metadata = documents[index].metadata | {"relevance_score": hit.score}
            best_documents.append(documents[index].model_copy(update={"metadata": metadata}))
        return best_documents


class SightrankRetriever(BaseRetriever):
    """A retriever over files and directories. A document is the text of a page or passage, with its location.

    Attributes:
        paths: As for `Reranker.search`, and so are `include`, `exclude` and `use_gitignore`.
        reranker: The models. The default keeps its index in the user's cache directory.
        top_n: The maximum number of documents to return.
        min_relevance: The minimum relevance of a returned document.
        effort: As for `Reranker.rank`. The default is the reranker's.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    paths: str | Path | list[str | Path]
    reranker: Reranker = Field(default_factory=lambda: Reranker(cache_dir=get_user_cache_directory()), exclude=True)
    top_n: int = Field(5, ge=1)
    min_relevance: float = 0
    effort: EffortName | None = None
    include: list[str] = Field(default_factory=list)
    exclude: list[str] = Field(default_factory=list)
    use_gitignore: bool = True

    def _build_options(self) -> dict[str, Any]:
        return {
            "top_k": self.top_n,
            "effort": self.effort,
            "include": self.include,
            "exclude": self.exclude,
            "use_gitignore": self.use_gitignore,
        }

    def _get_relevant_documents(self, query: str, *, run_manager: Any) -> list[Document]:
        return self._build_documents(self.reranker.search(query, self.paths, **self._build_options()))

    async def _aget_relevant_documents(self, query: str, *, run_manager: Any) -> list[Document]:
        return self._build_documents(await self.reranker.asearch(query, self.paths, **self._build_options()))

    def _build_documents(self, result: RerankResult) -> list[Document]:
        documents = []
        for retrieved in read_hit_texts(result, self.top_n, self.min_relevance):
            hit = retrieved.hit
            metadata = {"source": retrieved.metadata["file"], **retrieved.metadata, "relevance_score": hit.score}
            documents.append(Document(retrieved.text, id=hit.id, metadata=metadata))
        return documents
