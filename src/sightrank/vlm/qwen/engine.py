"""Qwen's engine, whose batch and cache budgets follow the device's free memory."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from sightrank.runtime import tensors
from sightrank.vlm import lora
from sightrank.vlm.adapter import Adapter
from sightrank.vlm.batched.engine import DecoderBatch, KvCache
from sightrank.vlm.batched.torch_engine import BaseTorchEngine
from sightrank.vlm.qwen import decoder

_TOKENS_PER_PAGE = 2000
_MAX_EMBEDDING_LEVELS = 4  # for an image token: the decoder's input and three DeepStack embeddings
_ACTIVATION_ROWS_PER_TOKEN = 16  # an estimate of working memory, in rows of the MLP's intermediate size

# Fractions of the memory that is free once the weights are loaded.
_CACHE_MEMORY_FRACTION = 0.4
_GROUP_MEMORY_FRACTION = 0.2
_BATCH_MEMORY_FRACTION = 0.2

_MAX_CACHED_PAGES = 64  # four lists
_MAX_GROUP_SIZE = 32
_MIN_BATCH_TOKENS = 2048
_MAX_BATCH_TOKENS = 32768
# On a CPU, larger batches only overflow its caches.
_CPU_VISION_BATCH_TOKENS = 400
_CPU_BATCH_TOKENS = 2048


class QwenEngine(BaseTorchEngine):
    """An `Engine` for Qwen2-VL, Qwen3-VL and Qwen3.5."""

    def __init__(self, processor: Any, model: Any, adapter: Adapter | None) -> None:
        super().__init__(processor, model)
        decoder.install_attention(self.text_model)
        self.empty_kv_cache = decoder.build_empty_kv_cache(self.text_model)
        if adapter:
            lora.attach_adapter(self.text_model, adapter)

        free_bytes = tensors.get_free_bytes(self.device)
        cached_token_bytes, working_token_bytes = self._estimate_token_bytes()
        fixed_state_bytes = sum(array.nbytes for array in self.empty_kv_cache)
        page_bytes = _TOKENS_PER_PAGE * cached_token_bytes + fixed_state_bytes
        self.cache_budget_bytes = min(_MAX_CACHED_PAGES * page_bytes, int(_CACHE_MEMORY_FRACTION * free_bytes))
        self.max_group_size = int(np.clip(_GROUP_MEMORY_FRACTION * free_bytes // page_bytes, 1, _MAX_GROUP_SIZE))

        if model.device.type == "cpu":
            self.max_batch_tokens = _CPU_BATCH_TOKENS
            self.max_vision_batch_cost = _CPU_VISION_BATCH_TOKENS
        else:
            token_capacity = _BATCH_MEMORY_FRACTION * free_bytes // working_token_bytes
            self.max_batch_tokens = int(np.clip(token_capacity, _MIN_BATCH_TOKENS, _MAX_BATCH_TOKENS))
            self.max_vision_batch_cost = self.max_batch_tokens

    def get_padded_length(self, cache_length: int, uses_adapter: bool) -> int:
        return 0  # KV caches are not stacked, so any of them can share a batch

    def run_decoder(self, batch: DecoderBatch, uses_adapter: bool) -> tuple[list[KvCache], Tensor]:
        with lora.enable_adapter(0) if uses_adapter else nullcontext():
            return decoder.run_decoder(self.text_model, batch, self.from_host)

    def run_lm_head(self, hidden_states: Tensor, target_ids: np.ndarray) -> Tensor:
        logits = tensors.compute_float32_logits(hidden_states, self.model.lm_head.weight)
        return logits.log_softmax(-1).gather(1, self.from_host(target_ids))

    def _estimate_token_bytes(self) -> tuple[int, int]:
        """Return the bytes that a token takes in the cache, and those that it takes during prefill."""
        config = self.text_model.config
        keys_and_values = self.empty_kv_cache[0]
        element_bytes = keys_and_values.element_size()

        kv_element_count = math.prod(keys_and_values.shape[:3]) * keys_and_values.shape[4]
        cached_bytes = (kv_element_count + _MAX_EMBEDDING_LEVELS * config.hidden_size) * element_bytes
        activation_bytes = _ACTIVATION_ROWS_PER_TOKEN * config.intermediate_size * element_bytes
        return cached_bytes, cached_bytes + activation_bytes
