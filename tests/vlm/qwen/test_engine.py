"""The budgets of Qwen's engine."""

import pytest
import tiny_qwen
import torch
import transformers

from sightrank import Reranker
from sightrank.vlm import loading
from sightrank.vlm.processors import load_processor

QWEN3_VL_2B_TEXT_CONFIG = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "head_dim": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
# 2000 tokens, each with its keys, its values and four embeddings, in bfloat16.
PAGE_BYTES = 2000 * (28 * 2 * 8 * 128 + 4 * 2048) * 2


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tiny_qwen.save_qwen(tmp_path_factory.mktemp("qwen3_vl"), "qwen3_vl")


@pytest.fixture(scope="module")
def full_size_model(model_directory):
    """A model with the decoder shapes of Qwen3-VL-2B, whose weights stay on the meta device."""
    config = transformers.AutoConfig.from_pretrained(model_directory)
    config.text_config.update(QWEN3_VL_2B_TEXT_CONFIG)
    with torch.device("meta"):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("free_bytes", "memory_gb", "expected_cached_pages", "expected_group_size", "has_max_token_budget"),
    [
        pytest.param(76e9, None, 64, 32, True, id="large-device"),
        pytest.param(3e9, None, 4, 2, False, id="small-device"),
        pytest.param(76e9, 1, 3, 32, True, id="explicit-memory-gb"),
    ],
)
def test_budgets_follow_free_device_memory(
    model_directory,
    full_size_model,
    monkeypatch,
    free_bytes,
    memory_gb,
    expected_cached_pages,
    expected_group_size,
    has_max_token_budget,
):
    monkeypatch.setattr(loading, "load_vlm", lambda *_: (load_processor(model_directory), full_size_model))
    monkeypatch.setattr("sightrank.runtime.tensors.get_free_bytes", lambda _: free_bytes)

    reranker = Reranker(model_directory, readout="pointwise", dtype="float32", encoders="none", memory_gb=memory_gb)

    ranker = reranker.components.ranker
    assert ranker.store.memory_cache.budget_bytes // PAGE_BYTES == expected_cached_pages
    assert ranker.backend.engine.max_group_size == expected_group_size
    assert (ranker.backend.engine.max_batch_tokens == 32768) == has_max_token_budget
