"""For a collection too large for one machine: Qdrant is the first stage, and sightrank reranks its best pages.

pip install qdrant-client sentence-transformers
python examples/vector_database.py [QUESTION DIRECTORY]

Qdrant runs in this process here. For a cluster, write QdrantClient(url=...).
"""

import sys
import tempfile
import uuid
from pathlib import Path

from qdrant_client import QdrantClient, models
from sentence_transformers import SentenceTransformer

from sightrank import Reranker, pdf_pages

EMBEDDING_MODEL = "ibm-granite/granite-embedding-97m-multilingual-r2"
COLLECTION_NAME = "pages"
MAX_EMBEDDED_CHARACTERS = 2000
FIRST_STAGE_DEPTH = 16
TOP_K = 3


def index_pages(client, embedder, directory):
    """Create the collection, with a point for each page of each PDF under `directory`."""
    vector_config = models.VectorParams(size=embedder.get_embedding_dimension(), distance=models.Distance.COSINE)
    client.create_collection(COLLECTION_NAME, vector_config)

    for path in sorted(Path(directory).rglob("*.pdf")):
        pages = pdf_pages(path)
        texts = [page.content.text[:MAX_EMBEDDED_CHARACTERS] for page in pages]
        embeddings = embedder.encode(texts).tolist()

        points = []
        for page, embedding in zip(pages, embeddings, strict=True):
            point_id = str(uuid.uuid5(uuid.NAMESPACE_URL, page.identifier))
            points.append(models.PointStruct(id=point_id, vector=embedding, payload=page.metadata))
        client.upsert(COLLECTION_NAME, points)


def search_pages(client, embedder, reranker, question):
    """Retrieve FIRST_STAGE_DEPTH pages from Qdrant, rerank them, and return the best TOP_K hits."""
    query_embedding = embedder.encode(question).tolist()
    points = client.query_points(COLLECTION_NAME, query_embedding, limit=FIRST_STAGE_DEPTH).points

    pages = [pdf_pages(point.payload["file"], [point.payload["page"]])[0] for point in points]
    first_stage_scores = [point.score for point in points]
    result = reranker.rank(question, pages, first_stage_scores=first_stage_scores, top_k=TOP_K)
    return result.top(TOP_K)


def main(question, directory, reranker):
    client = QdrantClient(":memory:")
    # The model is stored in bfloat16, in which many CPUs are very slow.
    embedder = SentenceTransformer(EMBEDDING_MODEL, model_kwargs={"dtype": "float32"})
    index_pages(client, embedder, directory)

    for hit in search_pages(client, embedder, reranker, question):
        file_name = Path(hit.metadata["file"]).name
        print(f"{hit.relevance:.2f}  {file_name}, page {hit.metadata['page']}: {hit.snippet}")


def run_sample():
    from sample_report import write_report  # only the sample needs reportlab

    with tempfile.TemporaryDirectory() as directory:
        write_report(Path(directory, "garden.pdf"))
        main("What does a family ticket cost?", directory, Reranker())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(*sys.argv[1:], Reranker())
    else:
        run_sample()
