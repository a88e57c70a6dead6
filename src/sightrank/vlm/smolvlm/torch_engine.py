"""SmolVLM's engine for CUDA, MPS, and CPUs at full precision."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sightrank.vlm import lora
from sightrank.vlm.adapter import Adapter
from sightrank.vlm.batched.torch_engine import BaseTorchEngine
from sightrank.vlm.smolvlm.config import SmolVlmConfig
from sightrank.vlm.smolvlm.engine import SmolVlmEngine
from sightrank.vlm.smolvlm.modules import Decoder, LmHead, VisionEncoder

_CUDA_BATCH_TILES = 32
_CUDA_BATCH_TOKENS = 16384
_DEFAULT_BATCH_TILES = 1
_DEFAULT_BATCH_TOKENS = 1024


class TorchEngine(BaseTorchEngine, SmolVlmEngine):
    """SmolVLM on torch, in the dtype of `model`. Only the LM head runs in `head_dtype`."""

    def __init__(
        self, processor: Any, model: Any, adapter: Adapter | None = None, head_dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(processor, model)
        self.config = SmolVlmConfig.from_transformers(processor, model.config)
        self.name = f"torch-{self.dtype}"

        is_cuda = model.device.type == "cuda"
        self.max_vision_batch_cost = _CUDA_BATCH_TILES if is_cuda else _DEFAULT_BATCH_TILES
        self.max_batch_tokens = _CUDA_BATCH_TOKENS if is_cuda else _DEFAULT_BATCH_TOKENS

        self._vision_encoder = VisionEncoder(model, processor.image_processor).to(model.device)
        self._decoder = Decoder(self.text_model)
        self._adapter_decoder = Decoder(lora.merge_adapter(self.text_model, adapter)) if adapter else self._decoder
        self._lm_head = LmHead(model, head_dtype)
        self.empty_kv_cache = (torch.zeros(self._decoder.empty_cache_shape, dtype=model.dtype, device=model.device),)

    def run_vision_encoder(self, tiles: np.ndarray) -> Tensor:
        image_embeddings: Tensor = self._vision_encoder(self.from_host(tiles))
        return image_embeddings

    def run_lm_head(self, hidden_states: Tensor, target_ids: np.ndarray) -> Tensor:
        logprobs: Tensor = self._lm_head(hidden_states, self.from_host(target_ids))
        return logprobs

    def _call_decoder(self, inputs: Sequence[Tensor], uses_adapter: bool) -> Sequence[Tensor]:
        decoder = self._adapter_decoder if uses_adapter else self._decoder
        outputs: Sequence[Tensor] = decoder(*inputs)
        return outputs
