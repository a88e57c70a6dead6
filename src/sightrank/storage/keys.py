"""Typed cache keys. A key's class determines the entry's tier and the type of its value."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from sightrank.storage.tiers import Tier

# Invariant. `class CacheKey[T]` would be inferred as covariant, and `put(key, value)` would then accept any value.
T = TypeVar("T")


@dataclass(frozen=True)
class CacheKey(Generic[T]):  # noqa: UP046
    """The key of an entry whose value has type `T`. Each type of entry has a subclass.

    Attributes:
        digest: Identifies the entry within its tier, across all key classes. On disk, it is the file's stem.
    """

    tier: ClassVar[Tier]
    digest: str


class Array(Protocol):
    """An array of any library, on any device."""

    @property
    def nbytes(self) -> int: ...


class ArrayKey[A: Array](CacheKey[tuple[A, ...]]):
    """The key of an `ArrayCache` entry. Entries with other keys are never written to the disk cache."""


class PrefixKey(ArrayKey[Any]):
    """The VLM's KV cache for a prompt prefix, in its engine's array type."""

    tier = Tier.PREFIXES


class VlmImageKey(ArrayKey[Any]):
    """The output of the VLM's vision encoder for an image, in its engine's array type."""

    tier = Tier.FEATURES


class EmbeddingKey(ArrayKey[np.ndarray]):
    """An encoder's embeddings of a text or an image, as a tuple of one array."""

    tier = Tier.VECTORS


class QueryEmbeddingKey(CacheKey[np.ndarray]):
    """An encoder's embedding of a query."""

    tier = Tier.FEATURES


class ImageUrlKey(CacheKey[str]):
    """The data URL of an image, for a remote VLM."""

    tier = Tier.FEATURES


class ThumbnailKey(CacheKey[np.ndarray]):
    """The downscaled pixels of an image, for duplicate detection."""

    tier = Tier.SOURCES


class RemoteHandleKey(CacheKey[str]):
    """The handle that another sightrank server returned for uploaded content."""

    tier = Tier.RECORDS
