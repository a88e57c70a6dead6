"""Ranking with a tuned adapter, and the cases in which one is rejected."""

import hashlib
import json
import shutil
import socket
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import tiny_qwen
from samples import build_noise_image

from sightrank import InputError, Reranker
from sightrank.readouts.pointwise import PointwiseReadout


class TestHandlesPreparedWithoutAdapter:
    @pytest.fixture(scope="class")
    @staticmethod
    def ranking(make_reranker, adapter_directory, tmp_path_factory):
        cache_directory = tmp_path_factory.mktemp("cache")
        images = [build_noise_image(0), build_noise_image(1)]
        handles = make_reranker(cache_dir=cache_directory).prepare(images)
        prepared_paths = set(cache_directory.rglob("*"))
        scores = make_reranker(adapter=adapter_directory, cache_dir=cache_directory).rank("red", handles).scores
        return SimpleNamespace(images=images, scores=scores, new_paths=set(cache_directory.rglob("*")) - prepared_paths)

    def test_handles_score_like_their_images(self, ranking, make_reranker, adapter_directory):
        expected_scores = make_reranker(adapter=adapter_directory).rank("red", ranking.images).scores

        assert ranking.scores == pytest.approx(expected_scores, rel=1e-4)

    def test_cached_prefixes_are_reused(self, ranking):
        assert len(ranking.new_paths) <= 1  # the prefix of the likelihood baseline, which has no candidate

    def test_adapter_changes_scores(self, ranking, reranker):
        assert ranking.scores != pytest.approx(reranker.rank("red", ranking.images).scores)


def test_adapter_leaves_other_pair_types_unchanged(make_reranker, reranker, adapter_directory):
    expected_scores = reranker.rank(build_noise_image(0), ["a", "b"]).scores

    scores = make_reranker(adapter=adapter_directory).rank(build_noise_image(0), ["a", "b"]).scores

    assert scores == pytest.approx(expected_scores)


def test_adapter_applies_to_copy_of_its_model(tiny_model_directory, adapter_directory, tmp_path):
    model_copy = shutil.copytree(tiny_model_directory, tmp_path / "moved", copy_function=shutil.copyfile)
    expected_scores = Reranker(tiny_model_directory, adapter=adapter_directory).rank("red", ["a"]).scores

    scores = Reranker(model_copy, adapter=adapter_directory).rank("red", ["a"]).scores

    assert scores == expected_scores


def test_adapter_is_rejected_on_other_model(adapter_directory, tmp_path):
    model_directory = tiny_qwen.save_qwen(tmp_path / "other", "qwen3_vl")

    with pytest.raises(InputError, match="has other weights"):
        Reranker(model_directory, adapter=adapter_directory)


def test_adapter_is_rejected_with_other_readout(make_reranker, adapter_directory):
    with pytest.raises(InputError, match="tuned for the pointwise readout"):
        make_reranker(adapter=adapter_directory, readout="choice")


def test_adapter_is_rejected_with_server(adapter_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        with pytest.raises(InputError, match="this machine only"):
            Reranker(server=url, adapter=adapter_directory)


def test_directory_without_manifest_is_rejected(make_reranker, tmp_path):
    with pytest.raises(InputError, match=r"no adapter\.json"):
        make_reranker(adapter=tmp_path)


def test_calibration_for_other_adapter_is_rejected(make_reranker, tiny_model_directory, adapter_directory, tmp_path):
    calibration_path = tmp_path / "fitted.json"
    calibration_path.write_text(replace(PointwiseReadout().calibration, model=tiny_model_directory.name).to_json())

    with pytest.raises(InputError, match="another adapter"):
        make_reranker(adapter=adapter_directory, calibration=calibration_path)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [('"pointwise-1"', '"pointwise-9"', "prompt"), ('"version": 1', '"version": 2', "version 1")],
    ids=["prompt", "format"],
)
def test_manifest_with_unknown_version_is_rejected(
    make_reranker, adapter_directory, tmp_path, old_text, new_text, message
):
    adapter_copy = shutil.copytree(adapter_directory, tmp_path / "copy")
    manifest_path = adapter_copy / "adapter.json"
    manifest_path.write_text(manifest_path.read_text().replace(old_text, new_text))

    with pytest.raises(InputError, match=message):
        make_reranker(adapter=adapter_copy)


def test_truncated_weights_are_rejected(make_reranker, adapter_directory, tmp_path):
    adapter_copy = shutil.copytree(adapter_directory, tmp_path / "copy")
    next(adapter_copy.glob("*.safetensors")).write_bytes(b"abc")

    with pytest.raises(InputError, match="damaged"):
        make_reranker(adapter=adapter_copy)


def test_version_1_adapter_opens(tiny_model_directory, make_reranker, tmp_path):
    """The files are written without sightrank, so that a change to its writers can't change the format."""
    weights = safetensors.numpy.save(
        {
            "head.weight": np.zeros((4, 64), np.float32),
            "head.bias": np.array([3, 3, 1, 1], np.float32),
            "layers.0.self_attn.q_proj.up": np.ones((64, 1), np.float16),
            "layers.0.self_attn.q_proj.down": np.ones((1, 64), np.float16),
        }
    )
    weights_digest = hashlib.sha256(weights).hexdigest()
    (tmp_path / f"adapter-{weights_digest[:16]}.safetensors").write_bytes(weights)

    model_bytes = (tiny_model_directory / "model.safetensors").read_bytes()
    model_samples = b"".join(model_bytes[len(model_bytes) * index // 256 :][:1024] for index in range(256))
    manifest = {
        "format": "sightrank-adapter",
        "version": 1,
        "model": "m",
        "revision": "r",
        "kinds": ["text"],
        "fingerprint": hashlib.sha256(model_samples).hexdigest(),
        "readout": "pointwise",
        "prompt": "pointwise-1",
        "sha256": weights_digest,
        "calibration": json.loads(PointwiseReadout((), True).calibration.to_json()),
    }
    (tmp_path / "adapter.json").write_text(json.dumps(manifest))

    result = make_reranker(adapter=tmp_path).rank("red", ["a"])

    assert result.features[0].values["yes_no"] == pytest.approx(2)
