"""Runs Qwen's transformers layers on a batch in which each row has a separate KV cache.

A KV cache holds, in this order: the keys and values, the next position id, and for each linear attention layer of
Qwen3.5 its convolution state and its recurrent state. No cache is modified or padded, so many rows can continue one.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from sightrank.vlm.batched.engine import KV_TOKEN_AXIS, DecoderBatch, KvCache

_ATTENTION_IMPLEMENTATION = "sightrank_rows"

# Indices into a KV cache.
_KEYS_AND_VALUES_INDEX = 0
_NEXT_POSITION_INDEX = 1
_FIRST_LINEAR_STATE_INDEX = 2


def _dispatch_attention(
    _layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _attention_mask: None,
    *,
    token_mixer: _TokenMixer,
    scaling: float,
    **_options: Any,
) -> tuple[Tensor, None]:
    return token_mixer.compute_full_attention(query, key, value, scaling), None


AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _dispatch_attention)


def install_attention(text_model: Any) -> None:
    """Switch `text_model` to the attention implementation that `run_decoder` requires."""
    text_model.config._attn_implementation = _ATTENTION_IMPLEMENTATION


def build_empty_kv_cache(text_model: Any) -> KvCache:
    """Build the KV cache of a sequence without tokens."""
    weight = text_model.embed_tokens.weight
    full_attentions = [layer.self_attn for layer in text_model.layers if hasattr(layer, "self_attn")]
    linear_attentions = [layer.linear_attn for layer in text_model.layers if hasattr(layer, "linear_attn")]

    head_count = text_model.config.num_key_value_heads
    keys_and_values = weight.new_zeros(2 * len(full_attentions), 1, head_count, 0, full_attentions[0].head_dim)
    next_position = weight.new_zeros(1, dtype=torch.long)
    arrays = [keys_and_values, next_position]
    for attention in linear_attentions:
        convolution_state = weight.new_zeros(1, attention.conv_dim, attention.conv_kernel_size - 1)
        recurrent_shape = (1, attention.num_v_heads, attention.head_k_dim, attention.head_v_dim)
        arrays += [convolution_state, weight.new_zeros(recurrent_shape, dtype=torch.float32)]
    return tuple(arrays)


def run_decoder(
    text_model: Any, batch: DecoderBatch, from_host: Callable[[np.ndarray], Tensor]
) -> tuple[list[KvCache], Tensor]:
    """Run all layers of `text_model` on `batch`. The result is that of `Engine.run_decoder`."""
    token_ids = from_host(batch.token_ids)
    position_ids = from_host(batch.position_ids)
    output_indices = from_host(batch.output_indices)

    hidden_states = text_model.embed_tokens(token_ids.clamp(min=0))
    is_image_token = token_ids[..., None] < 0
    embedding_indices = (-1 - token_ids).clamp(min=0)
    # Level 0 is the decoder's input. Level n is a DeepStack embedding, which is added to the output of layer n.
    embedding_levels: tuple[Tensor, ...] = ()
    if batch.image_embeddings:
        embedding_levels = torch.cat(batch.image_embeddings).unbind(1)
        hidden_states = torch.where(is_image_token, embedding_levels[0][embedding_indices], hidden_states)

    start_positions = torch.cat([kv_cache[_NEXT_POSITION_INDEX] for kv_cache in batch.kv_caches])
    position_embeddings = text_model.rotary_emb(hidden_states, position_ids + start_positions[:, None])
    attention_mask = np.arange(batch.token_ids.shape[1]) < np.array(batch.lengths)[:, None]
    token_mixer = _TokenMixer(batch, from_host(attention_mask)[..., None], position_embeddings)

    layer_count = len(text_model.layers)
    for depth, layer in enumerate(text_model.layers, 1):
        hidden_states = hidden_states + token_mixer.run_attention(layer, layer.input_layernorm(hidden_states))
        if depth == layer_count:  # nothing attends to the last layer's output, so its MLP runs on the outputs only
            hidden_states = hidden_states.flatten(0, 1)[output_indices]
        hidden_states = hidden_states + layer.mlp(layer.post_attention_layernorm(hidden_states))
        if depth < min(len(embedding_levels), layer_count):
            hidden_states = hidden_states + is_image_token * embedding_levels[depth][embedding_indices]

    next_positions = start_positions + (position_ids.amax((0, 2)) + 1).clamp(min=0)
    kv_caches = [token_mixer.pop_kv_cache(row, next_positions) for row in range(len(token_ids))]
    return kv_caches, text_model.norm(hidden_states).float()


class _TokenMixer:
    """The attention of one batch. It must be run layer by layer, and collects the rows' extended KV caches."""

    def __init__(self, batch: DecoderBatch, attention_mask: Tensor, position_embeddings: Any) -> None:
        self._batch = batch
        self._attention_mask = attention_mask  # False in the padding
        self._position_embeddings = position_embeddings
        self._get_causal_mask = cache(_build_causal_mask)

        self._keys_and_values_by_row: list[list[Tensor]] = [[] for _ in batch.kv_caches]
        self._linear_states_by_row: list[list[Tensor]] = [[] for _ in batch.kv_caches]
        self._key_index = 0  # of the next full attention layer, on the first axis of the keys and values
        self._linear_state_index = _FIRST_LINEAR_STATE_INDEX  # of the next linear attention layer, in a KV cache

    def run_attention(self, layer: Any, hidden_states: Tensor) -> Tensor:
        """Run the attention module of the next decoder layer."""
        if hasattr(layer, "linear_attn"):
            return self._compute_linear_attention(layer.linear_attn, hidden_states)
        output: Tensor = layer.self_attn(
            hidden_states, attention_mask=None, position_embeddings=self._position_embeddings, token_mixer=self
        )[0]
        return output

    def pop_kv_cache(self, row: int, next_positions: Tensor) -> KvCache:
        """Return the row's KV cache after the last layer, and release the per-layer tensors that it is built from."""
        if not self._batch.extends_kv_cache[row]:
            return self._batch.kv_caches[row]
        keys_and_values = torch.cat(self._keys_and_values_by_row[row])
        self._keys_and_values_by_row[row] = []
        return (keys_and_values, next_positions[row : row + 1], *self._linear_states_by_row[row])

    def compute_full_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend, row by row, to the row's KV cache and its new tokens."""
        output = torch.zeros_like(query)
        new_keys_and_values = torch.stack([key, value])
        layer_slice = slice(self._key_index, self._key_index + 2)
        for row, (kv_cache, length) in enumerate(zip(self._batch.kv_caches, self._batch.lengths, strict=True)):
            row_slice = slice(row, row + 1)
            segments = [kv_cache[_KEYS_AND_VALUES_INDEX][layer_slice], new_keys_and_values[:, row_slice, :, :length]]
            keys_and_values = torch.cat(segments, KV_TOKEN_AXIS)
            output[row_slice, :, :length] = self._compute_causal_attention(
                query[row_slice, :, :length], keys_and_values[0], keys_and_values[1], scale
            )
            if self._batch.extends_kv_cache[row]:
                self._keys_and_values_by_row[row].append(keys_and_values)

        self._key_index += 2
        return output.transpose(1, 2)

    def _compute_causal_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query_length = query.shape[2]
        cache_length = key.shape[2] - query_length
        if cache_length < query_length:
            # The `is_causal` kernel skips the masked half, which saves more than the padding queries cost.
            padded_query = functional.pad(query, (0, 0, cache_length, 0))
            output = functional.scaled_dot_product_attention(
                padded_query, key, value, is_causal=True, scale=scale, enable_gqa=True
            )
            return output[:, :, cache_length:]

        # Query heads that share a key head are laid along the token axis, so the KV cache is not copied for each.
        heads_per_group = query.shape[1] // key.shape[1]
        causal_mask = self._get_causal_mask(query_length, cache_length, heads_per_group, query.device)
        grouped_query = query.reshape(*key.shape[:2], -1, key.shape[3])
        output = functional.scaled_dot_product_attention(grouped_query, key, value, causal_mask, scale=scale)
        return output.reshape_as(query)

    def _compute_linear_attention(self, attention: Any, hidden_states: Tensor) -> Tensor:
        """Run Gated DeltaNet. The stock layer modifies its cache in place, and would add the padding to its state."""
        kv_caches = self._batch.kv_caches
        convolution_state = torch.cat([kv_cache[self._linear_state_index] for kv_cache in kv_caches])
        recurrent_state = torch.cat([kv_cache[self._linear_state_index + 1] for kv_cache in kv_caches])
        self._linear_state_index += 2

        convolution_input = torch.cat([convolution_state, attention.in_proj_qkv(hidden_states).mT], 2)
        projections = functional.conv1d(convolution_input, attention.conv1d.weight, groups=attention.conv_dim)
        projections = functional.silu(projections).mT
        query, key, value = projections.split([attention.key_dim, attention.key_dim, attention.value_dim], -1)

        time_step = functional.softplus(attention.in_proj_a(hidden_states).float() + attention.dt_bias)
        log_decay = -attention.A_log.float().exp() * time_step
        head_outputs, recurrent_state = torch_chunk_gated_delta_rule(
            query.unflatten(-1, (attention.num_k_heads, -1)),
            key.unflatten(-1, (attention.num_k_heads, -1)),
            value.unflatten(-1, (attention.num_v_heads, -1)),
            g=log_decay * self._attention_mask,
            beta=attention.in_proj_b(hidden_states).sigmoid() * self._attention_mask,
            initial_state=recurrent_state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        self._collect_linear_states(convolution_input, convolution_state.shape[2], recurrent_state)

        output_gate = attention.in_proj_z(hidden_states).reshape(-1, attention.head_v_dim)
        gated_outputs = attention.norm(head_outputs.reshape(-1, attention.head_v_dim), output_gate)
        output: Tensor = attention.out_proj(gated_outputs.view(*hidden_states.shape[:2], -1))
        return output

    def _collect_linear_states(self, convolution_input: Tensor, state_length: int, recurrent_state: Tensor) -> None:
        for row, length in enumerate(self._batch.lengths):
            if self._batch.extends_kv_cache[row]:
                convolution_state = convolution_input[row : row + 1, :, length : length + state_length]
                self._linear_states_by_row[row] += [convolution_state.clone(), recurrent_state[row : row + 1].clone()]


def _build_causal_mask(query_length: int, cache_length: int, heads_per_group: int, device: torch.device) -> Tensor:
    full_mask = torch.ones(query_length, cache_length + query_length, dtype=torch.bool, device=device)
    return full_mask.tril(cache_length).repeat(heads_per_group, 1)
