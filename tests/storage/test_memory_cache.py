"""The memory cache stays within its budget."""

from hypothesis import given
from hypothesis import strategies as st

from sightrank.storage.keys import EmbeddingKey, ImageUrlKey, PrefixKey, RemoteHandleKey, ThumbnailKey
from sightrank.storage.memory_cache import MemoryCache
from sightrank.storage.tiers import Tier

KEY_TYPES = [PrefixKey, ThumbnailKey, ImageUrlKey, EmbeddingKey, RemoteHandleKey]  # one for each tier
KEYS = [key_type(digest) for key_type in KEY_TYPES for digest in "abcdef"]


def test_key_types_cover_every_tier():
    assert [key_type.tier for key_type in KEY_TYPES] == list(Tier)


@given(st.lists(st.tuples(st.sampled_from(KEYS), st.integers(0, 150))))
def test_usage_never_exceeds_budget(writes):
    cache = MemoryCache(budget_bytes=100)
    for written_key, size_bytes in writes:
        cache.put(written_key, value=size_bytes, size_bytes=size_bytes)

        assert cache.used_bytes == sum(cache.get(key) or 0 for key in KEYS)
        assert cache.used_bytes <= 100


def test_touch_protects_entry_from_eviction():
    cache = MemoryCache(budget_bytes=100)
    cache.put(ImageUrlKey("first"), "first", 40)
    cache.put(ImageUrlKey("second"), "second", 40)

    cache.touch(ImageUrlKey("first"))
    cache.put(ImageUrlKey("third"), "third", 40)

    assert cache.find_by_prefix(ImageUrlKey("")) == ["first", "third"]
