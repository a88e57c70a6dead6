"""Counts of cache hits and misses."""

from collections import Counter
from dataclasses import dataclass, field

from sightrank.storage.tiers import Tier


def _build_zero_counts() -> Counter[Tier]:
    # With every tier present, a concurrent increment never resizes the counter while it is copied.
    return Counter(dict.fromkeys(Tier, 0))


@dataclass(frozen=True)
class LookupCounts:
    """The hits and misses of one storage level, by tier."""

    hits: Counter[Tier] = field(default_factory=_build_zero_counts)
    misses: Counter[Tier] = field(default_factory=_build_zero_counts)

    def count_lookup(self, tier: Tier, *, is_hit: bool) -> None:
        counter = self.hits if is_hit else self.misses
        counter[tier] += 1

    def copy(self) -> LookupCounts:
        return LookupCounts(self.hits.copy(), self.misses.copy())

    def __sub__(self, other: LookupCounts) -> LookupCounts:
        return LookupCounts(self.hits - other.hits, self.misses - other.misses)

    def __str__(self) -> str:
        tiers = [tier for tier in Tier if self.hits[tier] or self.misses[tier]]
        descriptions = [f"{tier} hits={self.hits[tier]} misses={self.misses[tier]}" for tier in tiers]
        return ", ".join(descriptions) or "none"
