"""The base class of SmolVLM's two engines. It stacks a batch's KV caches, so that one decoder call takes them all."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from sightrank.vlm.batched.engine import KV_TOKEN_AXIS, Array, DecoderBatch, KvCache, get_cache_length
from sightrank.vlm.smolvlm.config import SmolVlmConfig

# A KV cache's padding depends on its length alone, so that the other rows of a batch don't change its rounding errors.
_PADDING_MULTIPLE_TOKENS = 96
# Adapters mostly score pages, which at this multiple share one batch with slides and the query's baseline prompt.
_ADAPTER_PADDING_MULTIPLE_TOKENS = 288


class SmolVlmEngine(ABC):
    """An `Engine` that runs the vision encoder, the decoder and the LM head of `modules`."""

    config: SmolVlmConfig
    name: str  # part of cache keys, so it names every property of the engine that changes a result
    xp: Any
    empty_kv_cache: KvCache
    max_vision_batch_cost: int  # in tiles
    max_group_size = 32

    @abstractmethod
    def run_vision_encoder(self, tiles: np.ndarray) -> Array:
        """Run the vision encoder on uint8 tiles of shape (tiles, height, width, 3)."""

    @abstractmethod
    def from_host(self, array: np.ndarray) -> Array: ...

    @abstractmethod
    def _call_decoder(self, inputs: Sequence[Array], uses_adapter: bool) -> Sequence[Array]:
        """Call `modules.Decoder.forward`, or its compiled graph, with `inputs` as the arguments."""

    def get_padded_length(self, cache_length: int, uses_adapter: bool) -> int:
        multiple = _ADAPTER_PADDING_MULTIPLE_TOKENS if uses_adapter else _PADDING_MULTIPLE_TOKENS
        return math.ceil(cache_length / multiple) * multiple

    def run_decoder(self, batch: DecoderBatch, uses_adapter: bool) -> tuple[list[KvCache], Array]:
        cache_lengths = [get_cache_length(kv_cache) for kv_cache in batch.kv_caches]
        stacked_cache = self._stack_kv_caches(batch.kv_caches, self.get_padded_length(cache_lengths[0], uses_adapter))
        has_extended_rows = any(batch.extends_kv_cache)
        cached_columns = np.arange(batch.token_ids.shape[1] if has_extended_rows else 0, dtype=np.int64)

        inputs = [
            self.from_host(batch.token_ids),
            self._concatenate_embeddings(batch.image_embeddings),
            self.from_host(np.array(cache_lengths, np.int64)),
            self.from_host(batch.output_indices),
            self.from_host(cached_columns),
            *stacked_cache,
        ]
        *cache_outputs, hidden_states = self._call_decoder(inputs, uses_adapter)

        if not has_extended_rows:
            return batch.kv_caches, hidden_states
        return self._extend_kv_caches(batch, cache_outputs), hidden_states

    def _stack_kv_caches(self, kv_caches: list[KvCache], padded_length: int) -> list[Array]:
        """Stack `kv_caches` along the batch axis, with zeros after each one's tokens."""
        stacked_arrays = []
        for array_index, empty_array in enumerate(self.empty_kv_cache):
            slot_count, _, head_count, _, vector_size = empty_array.shape
            shape = (slot_count, len(kv_caches), head_count, padded_length, vector_size)
            stacked_array = self.xp.zeros(shape, dtype=empty_array.dtype, device=empty_array.device)
            for row, kv_cache in enumerate(kv_caches):
                stacked_array[:, row : row + 1, :, : get_cache_length(kv_cache)] = kv_cache[array_index]
            stacked_arrays.append(stacked_array)
        return stacked_arrays

    def _concatenate_embeddings(self, image_embeddings: list[Array]) -> Array:
        if image_embeddings:
            return self.xp.concat(image_embeddings)
        # The decoder gathers row 0 for every text token, so that row must exist.
        return self.from_host(np.zeros((1, self.config.hidden_size), np.float16))

    def _extend_kv_caches(self, batch: DecoderBatch, cache_outputs: Sequence[Array]) -> list[KvCache]:
        """Append the new keys and values to the caches of the rows that set `extends_kv_cache`."""
        # For each slot in order, the decoder returns one output for each array of a KV cache.
        array_count = len(self.empty_kv_cache)
        new_arrays = [self.xp.stack(cache_outputs[index::array_count]) for index in range(array_count)]

        kv_caches = list(batch.kv_caches)
        for row, length in enumerate(batch.lengths):
            if not batch.extends_kv_cache[row]:
                continue
            extended_arrays = []
            for cached_array, new_array in zip(batch.kv_caches[row], new_arrays, strict=True):
                new_tokens = new_array[:, row : row + 1, :, :length]
                extended_arrays.append(self.xp.concat([cached_array, new_tokens], axis=KV_TOKEN_AXIS))
            kv_caches[row] = tuple(extended_arrays)
        return kv_caches
