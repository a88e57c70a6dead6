"""What the query-first yes/no readout stores on disk."""

from samples import build_noise_image


def test_query_prefix_is_not_written_to_cache_directory(make_reranker, tmp_path):
    make_reranker(readout="yes-no", cache_dir=tmp_path).rank("red", [build_noise_image(0), "text"])

    assert [path.parent.name for path in tmp_path.rglob("*.safetensors")] == ["features"]
