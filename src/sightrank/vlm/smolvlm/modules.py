"""SmolVLM's transformers layers as three modules with only tensors for inputs and outputs. Both engines run them.

The parameter names of each `forward` are the input names of an exported graph, and attribute names enter the names of
its constants. They are therefore a stored format, versioned by `_EXPORT_VERSION` in `openvino_engine`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from sightrank.vlm.batched.engine import KV_TOKEN_AXIS

_ATTENTION_IMPLEMENTATION = "sightrank_prefix"
_MAX_PIXEL_VALUE = 255
_MASKED_SCORE = -3e4  # finite in float16
_MAX_INT8 = 127
_SCALE_EPSILON = 1e-6  # keeps the scale of an all-zero vector positive


class VisionEncoder(nn.Module):
    """A map from uint8 tiles of shape (tiles, height, width, 3) to the embedding of each image token."""

    shift: Tensor
    scale: Tensor

    def __init__(self, model: Any, image_processor: Any) -> None:
        super().__init__()
        self.vision = model.model.vision_model
        self.connector = model.model.connector
        self.register_buffer("shift", _MAX_PIXEL_VALUE * torch.tensor(image_processor.image_mean))
        self.register_buffer("scale", 1 / (_MAX_PIXEL_VALUE * torch.tensor(image_processor.image_std)))

    def forward(self, tiles: Tensor) -> Tensor:
        embedding_layer = self.vision.embeddings
        # Tiles have no padding, so no patch needs an attention mask or an interpolated position.
        position_embeddings = embedding_layer.position_embedding.weight
        pixels = (tiles.float() - self.shift) * self.scale
        pixels = pixels.permute(0, 3, 1, 2).to(position_embeddings.dtype)

        hidden_states = embedding_layer.patch_embedding(pixels).flatten(2).transpose(1, 2) + position_embeddings
        for layer in self.vision.encoder.layers:
            hidden_states = layer(hidden_states, None)
        image_embeddings: Tensor = self.connector(self.vision.post_layernorm(hidden_states))
        return image_embeddings


def _compute_attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *,
    update_cache: Callable[[int, Tensor], Tensor],
    scaling: float,
    **_options: Any,
) -> tuple[Tensor, None]:
    key = update_cache(2 * layer.layer_idx, key)
    value = update_cache(2 * layer.layer_idx + 1, value)

    # Query heads that share a key head are laid along the token axis, so the KV cache is not copied for each.
    batch_size = query.shape[0]
    query = query.reshape(batch_size, layer.config.num_key_value_heads, -1, layer.head_dim)
    if query.requires_grad and query.is_cpu:  # on a CPU, the fused kernel's backward pass is four times slower
        output = (scaling * query @ key.mT + attention_mask).softmax(-1) @ value
    else:
        output = nn.functional.scaled_dot_product_attention(query, key, value, attention_mask, scale=scaling)

    output = output.reshape(batch_size, layer.config.num_attention_heads, -1, layer.head_dim)
    return output.transpose(1, 2), None


AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _compute_attention)


class Decoder(nn.Module):
    """The text model, which continues a batch of stacked KV caches.

    Each array of a KV cache has the shape (slots, batch, heads, tokens, …). Slot 2n holds the keys of layer n, and
    slot 2n + 1 its values.
    """

    def __init__(self, text_model: Any) -> None:
        super().__init__()
        self.text = text_model
        config = text_model.config
        config._attn_implementation = _ATTENTION_IMPLEMENTATION
        self._heads_per_group = config.num_attention_heads // config.num_key_value_heads
        head_size = text_model.layers[0].self_attn.head_dim
        self.empty_cache_shape = (2 * config.num_hidden_layers, 1, config.num_key_value_heads, 0, head_size)

    def pack_vectors(self, vectors: Tensor) -> tuple[Tensor, ...]:
        """Convert keys or values to the arrays of a KV cache."""
        return (vectors,)

    @staticmethod
    def unpack_vectors(*arrays: Tensor) -> Tensor:
        """Invert `pack_vectors`."""
        return arrays[0]

    def forward(
        self, ids: Tensor, features: Tensor, lengths: Tensor, read: Tensor, keep: Tensor, *past: Tensor
    ) -> tuple[Tensor, ...]:
        """Run `_prefill_batch` under the exported graph's input names."""
        return self._prefill_batch(
            token_ids=ids,
            image_embeddings=features,
            cache_lengths=lengths,
            output_indices=read,
            cached_columns=keep,
            kv_cache=past,
        )

    def _prefill_batch(
        self,
        token_ids: Tensor,
        image_embeddings: Tensor,
        cache_lengths: Tensor,
        output_indices: Tensor,
        cached_columns: Tensor,
        kv_cache: tuple[Tensor, ...],
    ) -> tuple[Tensor, ...]:
        """Run all layers on one batch.

        Args:
            token_ids: Of shape (batch, tokens). The id -1 - n selects row n of `image_embeddings`.
            image_embeddings: Of shape (rows, hidden size).
            cache_lengths: The number of tokens in each row of `kv_cache`, without its padding.
            output_indices: The indices into the flattened `token_ids` whose hidden states are returned.
            cached_columns: The columns of `token_ids` whose keys and values are returned.
            kv_cache: The stacked and padded KV caches.

        Returns:
            Each slot's packed keys or values, followed by the hidden states.
        """
        hidden_states = self._embed_tokens(token_ids, image_embeddings)
        token_offsets = torch.arange(token_ids.shape[1], device=token_ids.device)
        position_embeddings = self.text.rotary_emb(hidden_states, cache_lengths[:, None] + token_offsets)
        padded_length = kv_cache[0].shape[KV_TOKEN_AXIS]
        attention_mask = self._build_attention_mask(token_ids, token_offsets, cache_lengths, padded_length)

        cache_outputs: list[Tensor] = []

        def update_cache(slot: int, new_vectors: Tensor) -> Tensor:
            cache_outputs.extend(self.pack_vectors(new_vectors.index_select(2, cached_columns)))
            cached_vectors = self.unpack_vectors(*(array[slot] for array in kv_cache))
            return torch.cat([cached_vectors, new_vectors], 2)

        attention_arguments = {
            "attention_mask": attention_mask.to(hidden_states.dtype),
            "position_embeddings": position_embeddings,
            "update_cache": update_cache,
        }
        *lower_layers, last_layer = self.text.layers
        for layer in lower_layers:
            hidden_states = layer(hidden_states, **attention_arguments)

        # Nothing attends to the last layer's output, so its MLP runs on `output_indices` only.
        attention_output = last_layer.self_attn(last_layer.input_layernorm(hidden_states), **attention_arguments)[0]
        hidden_states = (hidden_states + attention_output).flatten(0, 1).index_select(0, output_indices)
        hidden_states = hidden_states + last_layer.mlp(last_layer.post_attention_layernorm(hidden_states))

        # Unstacked and in this order, OpenVINO emits each output at once. Otherwise each pins a buffer: 0.6 GB in all.
        return (*cache_outputs, self.text.norm(hidden_states).float())

    def _embed_tokens(self, token_ids: Tensor, image_embeddings: Tensor) -> Tensor:
        text_inputs = self.text.embed_tokens(token_ids.clamp(min=0))
        is_text_token = token_ids[..., None] >= 0
        image_inputs = image_embeddings[(-1 - token_ids).clamp(min=0)].to(text_inputs.dtype)
        return torch.where(is_text_token, text_inputs, image_inputs)

    def _build_attention_mask(
        self, token_ids: Tensor, token_offsets: Tensor, cache_lengths: Tensor, padded_length: int
    ) -> Tensor:
        """Build an additive mask that admits each row's unpadded KV cache, and its new tokens causally."""
        key_indices = torch.arange(padded_length + token_ids.shape[1], device=token_ids.device)
        query_offsets = token_offsets.repeat(self._heads_per_group)[:, None]
        is_cached_key = key_indices < cache_lengths[:, None, None, None]
        is_causal_key = (key_indices >= padded_length) & (key_indices - padded_length <= query_offsets)
        return torch.where(is_cached_key | is_causal_key, 0.0, _MASKED_SCORE)


class Int8CacheDecoder(Decoder):
    """A decoder whose KV cache is int8, with one scale for each token and head: half the bytes of bfloat16."""

    def pack_vectors(self, vectors: Tensor) -> tuple[Tensor, ...]:
        scales = vectors.abs().amax(-1, keepdim=True) / _MAX_INT8 + _SCALE_EPSILON
        codes = (vectors / scales).round().clamp(-_MAX_INT8, _MAX_INT8).to(torch.int8)
        return codes, scales

    @staticmethod
    def unpack_vectors(*arrays: Tensor) -> Tensor:
        codes, scales = arrays
        return codes.float() * scales


class LmHead(nn.Module):
    """A map from hidden states to log-probabilities. It defaults to float32, because bfloat16 logits often tie."""

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.weight = nn.Parameter(model.lm_head.weight.detach().to(dtype), requires_grad=False)

    def forward(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Return the log-probabilities of the token ids `tokens`, which has one row for each hidden state."""
        logits = nn.functional.linear(hidden.to(self.weight.dtype), self.weight)
        return logits.float().log_softmax(-1).gather(1, tokens)
