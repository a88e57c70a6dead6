"""SmolVLM on the transformers backend, with the batched backend's tiling, as the reference for that backend."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from sightrank.documents.lazy_image import LazyImage
from sightrank.vlm.adapter import Adapter
from sightrank.vlm.base import ModelInfo
from sightrank.vlm.smolvlm.tiling import ImageTiler, stack_tiles
from sightrank.vlm.transformers_backend import TransformersBackend


class TiledTransformersBackend(TransformersBackend):
    """A transformers backend that passes finished tiles to the processor, which has no setting for this tiling."""

    def __init__(
        self, processor: Any, model: Any, info: ModelInfo, max_side: int, adapter: Adapter | None = None
    ) -> None:
        super().__init__(processor, model, info, max_side, adapter)
        tile_size = processor.image_processor.max_image_size["longest_edge"]
        self._tiler = ImageTiler(tile_size, processor.image_seq_len, max_side)

    def _build_model_inputs(self, text: str, images: Sequence[LazyImage]) -> Any:
        if not images:
            return super()._build_model_inputs(text, images)

        tiled_images = [self._tiler.split_image(image) for image in images]
        tiles = [Image.fromarray(tile) for tile in stack_tiles(tiled_images)]
        model_inputs = self._processor.image_processor(
            [tiles], do_resize=False, do_image_splitting=False, return_tensors="pt"
        )
        expanded_text = self._tiler.expand_image_tokens(text, tiled_images)
        model_inputs["input_ids"] = torch.tensor([self.chat_tokenizer.encode(expanded_text)])
        return model_inputs.to(self.info.device, dtype=self.model.dtype)
