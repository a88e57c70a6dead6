"""Finding and opening a VLM on this machine."""

import logging
import re

import pytest
import transformers

from sightrank import ModelError, Reranker


@pytest.fixture
def ignored_download_patterns(tmp_path, monkeypatch):
    """The `ignore_patterns` of each download from a fake Hub, which serves `tmp_path` for every model."""
    patterns = []

    def download_snapshot(name, local_files_only=False, **options):
        if not local_files_only:
            patterns.append(options.get("ignore_patterns"))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    return patterns


def test_text_model_is_rejected_before_weights_download(tmp_path, ignored_download_patterns):
    transformers.AutoConfig.for_model("llama").save_pretrained(tmp_path)

    with pytest.raises(ModelError, match="not a vision-language model"):
        Reranker("owner/text-model")

    assert ignored_download_patterns == ["*.safetensors"]


def test_model_requiring_torchvision_is_rejected_before_weights_download(tmp_path, ignored_download_patterns):
    transformers.AutoConfig.for_model("gemma4_unified").save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Gemma4UnifiedImageProcessor"}')

    with pytest.raises(ModelError, match=r"(?i)torchvision"):
        Reranker("owner/unified")

    assert ignored_download_patterns == ["*.safetensors"]


def test_model_load_is_logged(make_reranker, tiny_model_directory, caplog):
    with caplog.at_level(logging.INFO, "sightrank.vlm"):
        make_reranker(device="cpu", encoders="none")

    model_name = re.escape(tiny_model_directory.name)
    assert re.search(rf"{model_name} in [\d.]+ s: device=cpu, dtype=float32, engine=TorchEngine", caplog.text)
