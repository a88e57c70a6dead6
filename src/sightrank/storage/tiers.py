"""The cache's tiers, and the rule that selects the tier to evict from."""

from collections import Counter
from enum import StrEnum


class Tier(StrEnum):
    """A group of cache entries with a similar cost to recompute.

    The members are in eviction order: most bytes per second of recomputation first. The values are a stored format.
    """

    PREFIXES = "prefixes"  # the VLM's KV caches
    SOURCES = "sources"  # users' images, which are never written to disk
    FEATURES = "features"  # the VLM's image embeddings, and other model inputs
    VECTORS = "vectors"  # the encoders' embeddings
    RECORDS = "records"  # handles, OCR results and origins


DISK_TIERS = (Tier.PREFIXES, Tier.FEATURES, Tier.VECTORS)  # on disk, records are in the database


def select_eviction_tier(bytes_by_tier: Counter[Tier], budget_bytes: float) -> Tier:
    """Return the first tier that exceeds an equal share of `budget_bytes`, so that no tier is starved."""
    share_bytes = budget_bytes / len(Tier)
    return next(tier for tier in Tier if bytes_by_tier[tier] > share_bytes)
