"""A Haystack ranker."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sightrank.documents.inputs import Candidate, MultimodalInput
from sightrank.errors import InputError, require_extra
from sightrank.integrations.common import Chunk, rank_chunks
from sightrank.integrations.images import check_no_image_reference, is_image_data
from sightrank.reranker import Reranker
from sightrank.scoring.effort import EffortName, parse_effort

with require_extra("haystack"):
    from haystack import Document, component, default_from_dict, default_to_dict
    from haystack.dataclasses import ByteStream
    from haystack.utils import deserialize_callable, serialize_callable


def _convert_document(document: Document) -> Candidate:
    """Return the document's text, and its blob if that is an image. A path in its metadata is never opened."""
    blob = document.blob
    text = document.content or ""
    name = f"Document {document.id}"
    if blob and _is_image_blob(blob):
        return MultimodalInput(text, [blob.data])
    if text.strip():
        return MultimodalInput(text)
    check_no_image_reference(document.meta, name, "d.meta")
    if blob or document.content is None:
        raise InputError(
            f"{name} has neither content nor an image blob. Give it one, or pass to_candidate, a function that "
            "returns its image's Path or bytes, or its page from pdf_pages."
        )
    return MultimodalInput(text)


def _is_image_blob(blob: ByteStream) -> bool:
    """Check the MIME type, or else the data, since `ByteStream.from_file_path` sets no type by default."""
    if blob.mime_type in (None, "", "application/octet-stream"):
        return is_image_data(blob.data)
    return str(blob.mime_type).startswith("image/")


@component
class SightrankRanker:
    """A ranker that returns copies of the best documents, with their scores.

    Args:
        reranker: A `Reranker`, or a dict of its options, which a saved pipeline can hold.
        top_k: The maximum number of documents to return.
        min_relevance: The minimum relevance of a returned document.
        effort: As for `Reranker.rank`. The default is the reranker's.
        fusion: Whether the retriever's scores are fused in, if every document has one.
        to_candidate: Returns what is ranked for a document. The default is its text and its image blob.
    """

    def __init__(
        self,
        *,
        reranker: Reranker | dict[str, Any] | None = None,
        top_k: int = 5,
        min_relevance: float = 0,
        effort: EffortName | None = None,
        fusion: bool = True,
        to_candidate: Callable[[Document], Candidate] = _convert_document,
    ) -> None:
        if effort is not None:
            parse_effort(effort)
        self.top_k = top_k
        self.min_relevance = min_relevance
        self.effort = effort
        self.fusion = fusion
        self.to_candidate = to_candidate
        self._reranker_argument = reranker
        self._reranker = reranker if isinstance(reranker, Reranker) else None

    def warm_up(self) -> None:
        """Create the reranker, unless it exists. Each default model is loaded by the first call that needs it."""
        if self._reranker is None and not isinstance(self._reranker_argument, Reranker):
            self._reranker = Reranker(**(self._reranker_argument or {}))

    @component.output_types(documents=list[Document])
    def run(
        self, query: str, documents: list[Document], top_k: int | None = None, effort: EffortName | None = None
    ) -> dict[str, list[Document]]:
        """Rank `documents` for `query`.

        Args:
            query: The query's text.
            documents: The retriever's documents.
            top_k: Overrides the constructor's value.
            effort: Overrides the constructor's value.

        Returns:
            The best documents, under the key "documents".

        Raises:
            SightrankError: As for `Reranker.rank`. A document that only refers to an image is an `InputError`.
        """
        self.warm_up()
        assert self._reranker
        chunks = [
            Chunk(self.to_candidate(document), document.content or "", document.score if self.fusion else None)
            for document in documents
        ]
        best = rank_chunks(
            self._reranker,
            MultimodalInput(query),
            chunks,
            top_k or self.top_k,
            self.min_relevance,
            effort or self.effort,
        )
        return {"documents": [replace(documents[index], score=hit.score) for index, hit in best]}

    def to_dict(self) -> dict[str, Any]:
        """Serialize for a saved pipeline. Raise `InputError` if `reranker` was given as an object."""
        if isinstance(self._reranker_argument, Reranker):
            raise InputError("To save a pipeline, give SightrankRanker a dict of options as its reranker.")
        is_default_converter = self.to_candidate is _convert_document
        return default_to_dict(
            self,
            reranker=self._reranker_argument,
            to_candidate=None if is_default_converter else serialize_callable(self.to_candidate),
            top_k=self.top_k,
            min_relevance=self.min_relevance,
            effort=self.effort,
            fusion=self.fusion,
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> SightrankRanker:
        """Deserialize the output of `to_dict`."""
        parameters = dict(data["init_parameters"])
        converter_name = parameters.get("to_candidate")
        parameters["to_candidate"] = deserialize_callable(converter_name) if converter_name else _convert_document
        return default_from_dict(cls, data | {"init_parameters": parameters})
