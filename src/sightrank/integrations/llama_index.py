"""A LlamaIndex node postprocessor and retriever."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sightrank._util.disk import get_user_cache_directory
from sightrank.documents.access import Paths
from sightrank.documents.inputs import Candidate, ImageInput, MultimodalInput
from sightrank.documents.patterns import Patterns
from sightrank.errors import InputError, require_extra
from sightrank.integrations.common import Chunk, rank_chunks, read_hit_texts
from sightrank.integrations.images import check_no_image_reference, decode_image
from sightrank.reranker import Reranker
from sightrank.result import RerankResult
from sightrank.scoring.effort import EffortName

with require_extra("llama-index"):
    from llama_index.core.postprocessor.types import BaseNodePostprocessor
    from llama_index.core.retrievers import BaseRetriever
    from llama_index.core.schema import (
        BaseNode,
        ImageDocument,
        ImageNode,
        MetadataMode,
        NodeWithScore,
        QueryBundle,
        TextNode,
    )
    from pydantic import Field


def _get_images(node: BaseNode) -> list[ImageInput]:
    """Return the node's image, if it has one, without `resolve_image()`, which would fetch a URL."""
    name = f"Node {node.node_id}"
    resource = getattr(node, "image_resource", None)
    if resource:
        encoded = resource.data and resource.data.decode()  # MediaResource holds base64
        path = resource.path
        url = resource.url
    else:
        encoded = getattr(node, "image", None)
        path = getattr(node, "image_path", None)
        url = getattr(node, "image_url", None)

    if encoded:
        return [decode_image(encoded, name)]
    if path:
        return [Path(path)]
    if url and str(url).startswith("data:"):
        return [decode_image(str(url), name)]
    if url:
        raise InputError(f"{name} has only an image URL, and sightrank fetches none. Give it the image.")
    return []


def _convert_node(node: BaseNode) -> Candidate:
    text = node.get_content(MetadataMode.NONE)
    images = _get_images(node)
    if not text.strip() and not images:
        _check_is_blank(node)
    return MultimodalInput(text, images)


def _check_is_blank(node: BaseNode) -> None:
    """Raise InputError if a node without text or image data stands for media, and so isn't really blank."""
    name = f"Node {node.node_id}"
    check_no_image_reference(node.metadata, name, "d.metadata")
    has_resource = any(getattr(node, f"{medium}_resource", None) for medium in ("image", "audio", "video"))
    # ImageNode's constructor discards the data of an image_resource.
    if has_resource or isinstance(node, ImageNode | ImageDocument):
        raise InputError(
            f"{name} has neither text nor image data. Pass ImageNode(image=...), ImageNode(image_path=...), "
            "or a Node whose image_resource has data or a path."
        )


def _convert_query(bundle: QueryBundle) -> MultimodalInput:
    return MultimodalInput(bundle.query_str, [Path(bundle.image_path)] if bundle.image_path else [])


class SightrankPostprocessor(BaseNodePostprocessor):
    """A postprocessor that reranks text and image nodes.

    Attributes:
        reranker: The models. The default is `Reranker()`.
        top_n: The maximum number of nodes to return.
        min_relevance: The minimum relevance of a returned node.
        effort: As for `Reranker.rank`. The default is the reranker's.
        fusion: Whether the retriever's scores are fused in, if every node has one.
        to_candidate: Returns what is ranked for a node. The default is its text and its image.
    """

    reranker: Reranker = Field(default_factory=Reranker, exclude=True)
    top_n: int = 5
    min_relevance: float = 0
    effort: EffortName | None = None
    fusion: bool = True
    to_candidate: Callable[[BaseNode], Candidate] = Field(default=_convert_node, exclude=True)

    @classmethod
    def class_name(cls) -> str:
        return "SightrankPostprocessor"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise InputError("Reranking needs a query: pass query_str or query_bundle.")
        chunks = []
        for scored_node in nodes:
            text = scored_node.node.get_content(MetadataMode.NONE)
            score = scored_node.score if self.fusion else None
            chunks.append(Chunk(self.to_candidate(scored_node.node), text, score))
        query = _convert_query(query_bundle)
        best = rank_chunks(self.reranker, query, chunks, self.top_n, self.min_relevance, self.effort)
        return [NodeWithScore(node=nodes[index].node, score=hit.score) for index, hit in best]


class SightrankRetriever(BaseRetriever):
    """A retriever over files and directories. A node is the text of a page or passage, with its location.

    Args:
        paths: As for `Reranker.search`, and so are `include`, `exclude` and `use_gitignore`.
        reranker: The models. The default keeps its index in the user's cache directory.
        top_n: The maximum number of nodes to return.
        min_relevance: The minimum relevance of a returned node.
        effort: As for `Reranker.rank`. The default is the reranker's.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        reranker: Reranker | None = None,
        top_n: int = 5,
        min_relevance: float = 0,
        effort: EffortName | None = None,
        include: Patterns = (),
        exclude: Patterns = (),
        use_gitignore: bool = True,
    ) -> None:
        super().__init__()
        self._paths = paths
        self._reranker = reranker or Reranker(cache_dir=get_user_cache_directory())
        self._top_n = top_n
        self._min_relevance = min_relevance
        self._options: dict[str, Any] = {
            "top_k": top_n,
            "effort": effort,
            "include": include,
            "exclude": exclude,
            "use_gitignore": use_gitignore,
        }

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return self._build_nodes(self._reranker.search(_convert_query(query_bundle), self._paths, **self._options))

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return self._build_nodes(
            await self._reranker.asearch(_convert_query(query_bundle), self._paths, **self._options)
        )

    def _build_nodes(self, result: RerankResult) -> list[NodeWithScore]:
        nodes = []
        for retrieved in read_hit_texts(result, self._top_n, self._min_relevance):
            node = TextNode(
                id_=retrieved.hit.id,
                text=retrieved.text,
                metadata=retrieved.metadata,
                excluded_llm_metadata_keys=["snippet", "copies"],  # they would repeat the text
            )
            nodes.append(NodeWithScore(node=node, score=retrieved.hit.score))
        return nodes
