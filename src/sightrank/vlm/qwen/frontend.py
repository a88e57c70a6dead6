"""Qwen's input side: image patches, the vision encoder, and M-RoPE position ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sightrank._util.digests import hash_values
from sightrank.documents.lazy_image import LazyImage
from sightrank.vlm import lora
from sightrank.vlm.batched.engine import ImageEmbeddings
from sightrank.vlm.batched.torch_engine import BaseTorchEngine
from sightrank.vlm.processors import build_chat_tokenizer, load_input_image

_CHANNEL_COUNT = 3


@dataclass(frozen=True)
class ImagePatches:
    """One preprocessed image."""

    pixels: np.ndarray  # uint8, with one row for each patch
    grid_thw: np.ndarray  # of shape (1, 3): the numbers of frames, patch rows and patch columns


class _PatchEmbedding(nn.Module):
    """The stock Conv3d as a linear layer. It has one output for each patch, so it is a single matrix product."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self._convolution = convolution

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches, self._convolution.weight.flatten(1), self._convolution.bias)


class QwenFrontend:
    """A `Frontend` whose image embeddings are `grid_thw`, the decoder's input, and any DeepStack embeddings."""

    persists_kv_caches = False  # a page's KV cache takes 0.2 GB, so a few pages would fill the disk budget

    def __init__(self, engine: BaseTorchEngine, revision: str, max_side: int) -> None:
        self._engine = engine
        self._image_processor = engine.processor.image_processor
        self._max_side = max_side

        self.chat_tokenizer = build_chat_tokenizer(engine.processor)
        self.image_token = engine.processor.image_token
        self.context_length = engine.text_model.config.max_position_embeddings
        self.vocabulary_size = engine.text_model.config.vocab_size
        self.cache_namespace = hash_values(revision, engine.dtype, max_side)

        stock_encoder = engine.model.model.visual
        self._vision_encoder: Any = lora.copy_with_shared_weights(stock_encoder)
        self._vision_encoder.patch_embed = _PatchEmbedding(stock_encoder.patch_embed.proj)

    def preprocess_image(self, image: LazyImage) -> ImagePatches:
        """Split `image` into uint8 patches, a quarter of the bytes of float32 to copy. The device normalizes them."""
        decoded_image = load_input_image(image, self._max_side)
        output = self._image_processor(
            [decoded_image], do_resize=not image.has_fixed_size, do_rescale=False, do_normalize=False
        )
        pixels = np.asarray(output["pixel_values"]).astype(np.uint8)
        return ImagePatches(pixels, np.asarray(output["image_grid_thw"]))

    def estimate_cost(self, image_input: ImagePatches) -> int:
        """Return the image's number of tokens."""
        return len(image_input.pixels) // int(self._image_processor.merge_size) ** 2

    def encode_images(self, image_inputs: Sequence[ImagePatches]) -> list[ImageEmbeddings]:
        pixels = self._engine.from_host(np.concatenate([patches.pixels for patches in image_inputs]))
        grid_thw = self._engine.from_host(np.concatenate([patches.grid_thw for patches in image_inputs]))
        output = self._vision_encoder(self._normalize_pixels(pixels), grid_thw=grid_thw, return_dict=True)

        deepstack_levels = getattr(output, "deepstack_features", None) or ()
        token_counts = [self.estimate_cost(patches) for patches in image_inputs]
        split_levels = [level.split(token_counts) for level in (output.pooler_output, *deepstack_levels)]

        image_embeddings: list[ImageEmbeddings] = []
        for index, patches in enumerate(image_inputs):
            # Cloned, because a view would keep the whole batch in memory.
            levels = [level[index].clone() for level in split_levels]
            image_embeddings.append((torch.from_numpy(patches.grid_thw), *levels))
        return image_embeddings

    def expand_image_tokens(self, text: str, image_embeddings: Sequence[ImageEmbeddings]) -> str:
        expanded_text, *following_texts = text.split(self.image_token)
        for embeddings, following_text in zip(image_embeddings, following_texts, strict=True):
            token_count = len(embeddings[1])
            expanded_text += self.image_token * token_count + following_text
        return expanded_text

    def flatten_embeddings(self, embeddings: ImageEmbeddings) -> list[Tensor]:
        """Return one tensor of shape (tokens, levels, hidden size)."""
        return [torch.stack(embeddings[1:], 1)]

    def compute_position_ids(self, token_ids: np.ndarray, image_embeddings: Sequence[ImageEmbeddings]) -> np.ndarray:
        """Compute M-RoPE ids. An image's tokens form a grid, which advances the position by its longer side only."""
        grid_thw = None
        if image_embeddings:
            grid_thw = torch.cat([embeddings[0].cpu() for embeddings in image_embeddings])

        input_ids = torch.from_numpy(token_ids[None])
        token_types = (input_ids < 0).int()
        base_model = self._engine.model.model
        position_ids: Tensor = base_model.get_rope_index(input_ids, token_types, image_grid_thw=grid_thw)[0]
        return position_ids[:, 0].numpy()

    def _normalize_pixels(self, pixels: Tensor) -> Tensor:
        image_processor = self._image_processor
        statistics = np.array([image_processor.image_mean, image_processor.image_std], np.float32)
        mean, standard_deviation = self._engine.from_host(statistics)[..., None]

        channels = pixels.view(len(pixels), _CHANNEL_COUNT, -1)
        normalized_channels: Tensor = (channels.float() * image_processor.rescale_factor - mean) / standard_deviation
        return normalized_channels.flatten(1).to(self._engine.model.dtype)
