"""Compiled models are rebuilt when they are damaged, and evicted when they exceed the size limit."""

import os
import shutil
from unittest.mock import Mock

import pytest
from samples import build_noise_image

from sightrank.runtime import model_cache

BLOB_BYTES = 1000
PAGE_BYTES = 4096


def zero_middle_page(data):
    middle = len(data) // 2
    return data[:middle] + bytes(PAGE_BYTES) + data[middle + PAGE_BYTES :]


def rank_image(reranker):
    return reranker.rank("red", [build_noise_image(0)]).scores


@pytest.fixture(scope="module")
def int8_reranker(make_reranker):
    return make_reranker(dtype="int8", encoders="none")


@pytest.mark.parametrize(
    ("file_name", "damage"),
    [
        pytest.param("decoder.blob", zero_middle_page, id="overwritten_graph"),
        pytest.param("tower.blob", lambda data: b"", id="empty_graph"),
        pytest.param("spec.json", lambda data: b"{}", id="replaced_spec"),
        pytest.param("checksums.json", lambda data: b"[]", id="malformed_checksums"),
    ],
)
def test_damaged_compiled_model_is_rebuilt(int8_reranker, make_reranker, tmp_path, monkeypatch, file_name, damage):
    expected_scores = rank_image(int8_reranker)
    intact_directory = int8_reranker.components.ranker.backend.engine._graphs["decoder"]._compiled_model.directory
    damaged_directory = shutil.copytree(intact_directory, tmp_path / "engines" / intact_directory.name)
    damaged_path = damaged_directory / file_name
    damaged_path.write_bytes(damage(damaged_path.read_bytes()))
    build_directories = []

    def copy_intact_files(module_name, arguments, model_name, graph_count):
        output_directory = arguments[-1]
        build_directories.append(output_directory)
        ignore_checksums = shutil.ignore_patterns("checksums.json")
        shutil.copytree(intact_directory, output_directory, dirs_exist_ok=True, ignore=ignore_checksums)

    monkeypatch.setenv("SIGHTRANK_CACHE", str(tmp_path))
    monkeypatch.setattr("sightrank.vlm.smolvlm.openvino_engine.run_exporter", copy_intact_files)

    scores = rank_image(make_reranker(dtype="int8", encoders="none"))

    assert scores == expected_scores
    assert len(build_directories) == 1


def open_compiled_model(key):
    """Open a model of one blob. All others become a second older, so that their order needs no fine-grained clock."""
    for last_use_time, _, directory in model_cache.list_entries():
        os.utime(directory, (last_use_time - 1, last_use_time - 1))
    model = model_cache.CompiledModel(key, lambda directory: (directory / "blob").write_bytes(bytes(BLOB_BYTES)))
    model.build_if_missing()
    return model


def test_eviction_removes_least_recently_used_unreferenced_model(tmp_path, monkeypatch):
    monkeypatch.setenv("SIGHTRANK_CACHE", str(tmp_path))
    monkeypatch.setattr(model_cache, "MAX_TOTAL_BYTES", 3.5 * BLOB_BYTES)
    referenced_model = open_compiled_model("referenced")

    for key in ("a", "b", "a", "c"):
        open_compiled_model(key)

    assert [directory.name for _, _, directory in model_cache.list_entries()] == ["referenced", "a", "c"]
    assert len(referenced_model.map_file("blob")) == BLOB_BYTES


@pytest.fixture
def verified_model(tmp_path, monkeypatch):
    """A model whose blob has passed its checksum, and is old enough for that to be recorded."""
    if not model_cache._BOOT_ID_PATH.exists():
        pytest.skip("Without a boot id, every load verifies the checksum.")
    monkeypatch.setenv("SIGHTRANK_CACHE", str(tmp_path))
    monkeypatch.setattr(model_cache, "_MIN_STAMP_AGE_SECONDS", -1)
    model = open_compiled_model("verified")
    model.map_file("blob")
    return model


def test_unchanged_file_is_verified_once_for_each_boot(verified_model, tmp_path, monkeypatch):
    compute_checksum = Mock(wraps=model_cache._compute_checksum)
    monkeypatch.setattr(model_cache, "_compute_checksum", compute_checksum)
    (tmp_path / "boot_id").write_text("another boot")

    verified_model.map_file("blob")
    assert compute_checksum.call_count == 0

    monkeypatch.setattr(model_cache, "_BOOT_ID_PATH", tmp_path / "boot_id")
    verified_model.map_file("blob")
    assert compute_checksum.call_count == 1


def test_file_damaged_after_its_verification_is_rebuilt(verified_model):
    path = verified_model.directory / "blob"
    path.write_bytes(b"\1" * BLOB_BYTES)
    os.utime(path, (1, 1))  # the clock may not have advanced since the build

    assert verified_model.map_file("blob")[:] == bytes(BLOB_BYTES)
