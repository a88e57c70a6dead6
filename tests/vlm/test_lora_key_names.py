"""Merging a published LoRA, whose keys may use the layer names of an older transformers."""

import pytest
import tiny_qwen
from samples import build_noise_image

from sightrank import ModelError, Reranker


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return tiny_qwen.save_qwen(tmp_path_factory.mktemp("lora") / "base", "qwen2_vl")


def score_with_lora(lora_directory, base_directory, rename_key):
    tiny_qwen.save_lora(lora_directory, base_directory, rename_key)
    return Reranker(lora_directory, readout="yes-no", dtype="float32").rank("red", [build_noise_image(0)]).scores


def test_legacy_key_names_give_same_scores(base_directory, tmp_path):
    expected_scores = score_with_lora(tmp_path / "lora", base_directory, str)

    scores = score_with_lora(tmp_path / "lora", base_directory, tiny_qwen.to_legacy_name)

    assert scores == expected_scores


def test_keys_without_matching_layer_are_rejected(base_directory, tmp_path):
    with pytest.raises(ModelError, match="fit no layer"):
        score_with_lora(tmp_path / "lora", base_directory, lambda key: key.replace("layers.1.", "blocks.1."))
