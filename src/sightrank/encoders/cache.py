"""An encoder's entries in the store: cached embeddings, and the pooling that they were computed with."""

from collections.abc import Mapping

import numpy as np

from sightrank._util.digests import hash_values
from sightrank.storage.arrays import ArrayEntry
from sightrank.storage.keys import (
    EmbeddingKey,
    QueryEmbeddingKey,
)
from sightrank.storage.store import Store


class EmbeddingCache:
    """The embeddings of the encoder with the given `identity`, by the digest of their text or image."""

    def __init__(self, store: Store, identity: str) -> None:
        self._store = store
        self._identity = identity

    def get_embeddings(self, digest: str) -> np.ndarray | None:
        arrays = self._store.arrays.get(self._build_key(digest), np.asarray)
        return arrays[0] if arrays else None

    def put_embeddings(self, embeddings_by_digest: Mapping[str, np.ndarray]) -> None:
        entries = []
        for digest, embeddings in embeddings_by_digest.items():
            entries.append(ArrayEntry(self._build_key(digest), (embeddings,), [digest]))
        self._store.arrays.put(entries, np.asarray)

    def put_embeddings_in_memory(self, digest: str, embeddings: np.ndarray) -> None:
        self._store.memory_cache.put(self._build_key(digest), (embeddings,), embeddings.nbytes, [digest])

    def get_query_embedding(self, query_text: str) -> np.ndarray | None:
        return self._store.memory_cache.get(self._build_query_key(query_text))

    def put_query_embedding(self, query_text: str, embedding: np.ndarray) -> None:
        """Cache in memory only, because queries are never written to disk."""
        self._store.memory_cache.put(self._build_query_key(query_text), embedding, embedding.nbytes)

    def _build_key(self, digest: str) -> EmbeddingKey:
        return EmbeddingKey(hash_values("vectors", self._identity, digest))

    def _build_query_key(self, query_text: str) -> QueryEmbeddingKey:
        return QueryEmbeddingKey(hash_values("vectors", self._identity, f"query {query_text}"))


def register_pooling(store: Store, revision: str, pooling: str) -> str:
    """Return the first pooling that `store` was used with at `revision`, and record `pooling` if there is none."""
    key = hash_values("pooling", revision)
    record = store.records.get_record(key)
    if isinstance(record, dict) and "pooling" in record:
        return str(record["pooling"])
    store.records.put_record(key, {"pooling": pooling})
    return pooling
