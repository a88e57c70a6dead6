"""The cache is bounded and private, and neither its eviction nor its damage changes a ranking."""

import shutil

import pytest
from disks import list_cache_files
from samples import build_noise_image

IMAGES = [build_noise_image(seed) for seed in range(4)]
SMALL_BUDGET_GB = 40e-6
SMALL_BUDGET_BYTES = 40_000


def read_cache_files(cache_directory):
    return {path: path.read_bytes() for path in list_cache_files(cache_directory)}


@pytest.fixture(scope="module")
def uncached_scores(make_reranker):
    return make_reranker().rank("red", IMAGES).scores


@pytest.fixture(scope="module")
def filled_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("filled")


@pytest.fixture(scope="module")
def cached_scores(make_reranker, filled_cache_directory):
    """Rank `IMAGES` with the default settings, which fills `filled_cache_directory`."""
    return make_reranker(cache_dir=filled_cache_directory).rank("red", IMAGES).scores


@pytest.fixture
def cache_copy(filled_cache_directory, cached_scores, tmp_path):
    return shutil.copytree(filled_cache_directory, tmp_path / "cache")


class TestSmallBudget:
    @pytest.fixture(scope="class", params=["memory_gb", "disk_gb"])
    @staticmethod
    def budget_option(request):
        return request.param

    @pytest.fixture(scope="class")
    @staticmethod
    def small_cache_directory(tmp_path_factory, budget_option):
        return tmp_path_factory.mktemp(budget_option)

    @pytest.fixture(scope="class")
    @staticmethod
    def result(make_reranker, budget_option, small_cache_directory):
        options = {budget_option: SMALL_BUDGET_GB}
        if budget_option == "disk_gb":
            options["cache_dir"] = small_cache_directory
        return make_reranker(**options).rank("red", IMAGES)

    def test_eviction_is_reported(self, result, budget_option):
        assert any(f"evicted to stay within {budget_option}" in note for note in result.notes)

    def test_eviction_changes_no_score(self, result, uncached_scores):
        assert result.scores == pytest.approx(uncached_scores, abs=1e-4)

    @pytest.mark.usefixtures("result")
    def test_files_stay_within_budget(self, small_cache_directory):
        total_bytes = sum(path.stat().st_size for path in list_cache_files(small_cache_directory))

        assert total_bytes <= SMALL_BUDGET_BYTES


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-9], lambda data: data[:-1] + b"\x55", lambda data: b""],
    ids=["truncated", "changed byte", "empty"],
)
def test_damaged_entry_is_recomputed(make_reranker, cache_copy, cached_scores, corrupt):
    intact_files = read_cache_files(cache_copy)
    for path, data in intact_files.items():
        path.write_bytes(corrupt(data))

    result = make_reranker(cache_dir=cache_copy).rank("red", IMAGES)

    assert result.scores == cached_scores
    assert read_cache_files(cache_copy) == intact_files


def test_cache_directory_changes_no_score(cached_scores, uncached_scores):
    assert cached_scores == uncached_scores


@pytest.mark.parametrize("options", [{"detail": 64}, {"dtype": "bfloat16"}], ids=["detail", "dtype"])
def test_other_settings_reuse_no_entry(make_reranker, cache_copy, options):
    expected = make_reranker(**options).rank("red", IMAGES)

    result = make_reranker(cache_dir=cache_copy, **options).rank("red", IMAGES)

    assert result.scores == expected.scores


def test_cache_files_are_private(make_reranker, tmp_path):
    make_reranker(cache_dir=tmp_path).prepare(IMAGES)

    non_owner_permissions = {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")}
    assert list_cache_files(tmp_path)
    assert non_owner_permissions == {0}
