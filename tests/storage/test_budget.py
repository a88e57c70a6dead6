"""The memory cache's default budget adapts, and the user's does not."""

from sightrank.storage.store import Store


def test_default_budget_is_smaller_with_cache_directory(tmp_path):
    assert Store(tmp_path).memory_cache.budget_bytes < Store().memory_cache.budget_bytes


def test_default_budget_is_1_gb_without_cache_directory(tmp_path):
    assert Store().memory_cache.budget_bytes == Store(tmp_path, memory_gb=1).memory_cache.budget_bytes


def test_reduce_preserves_reserved_bytes():
    store = Store()
    store.memory_budget.reserve(2_000_000_000)

    store.memory_budget.reduce()

    assert store.memory_cache.budget_bytes == 2_000_000_000


def test_reserve_does_not_change_explicit_budget():
    store = Store(memory_gb=0.5)

    store.memory_budget.reserve(2_000_000_000)

    assert store.memory_cache.budget_bytes == 500_000_000
