"""The encoders' engine for CUDA, MPS, non-x86 CPUs and exact float32."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from sightrank.encoders.engine import TextInput, TokenizedInput, pad_sequences, tokenize_inputs
from sightrank.encoders.modules import load_modules
from sightrank.encoders.probe import verify_encoder
from sightrank.encoders.spec import Role
from sightrank.runtime import tensors
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.runtime.loading import guard_model_loading, select_dtype

_MAX_BATCH_TOKENS = 2048
_MAX_CUDA_BATCH_TOKENS = 16384


class TorchEngine:
    """An `Engine` on torch. With `verify`, it runs the probe at each load."""

    legacy_name: str | None = None

    def __init__(self, checkpoint: Checkpoint, role: Role, device: str, dtype: str, *, verify: bool) -> None:
        if verify:
            verify_encoder(checkpoint, role)
        self.dtype = select_dtype(device) if dtype == "auto" else dtype
        self.name = f"torch-{self.dtype}"
        self._device = device
        self._max_batch_tokens = _MAX_CUDA_BATCH_TOKENS if device.startswith("cuda") else _MAX_BATCH_TOKENS

        modules = load_modules(checkpoint, role, self.dtype)
        self.spec = modules.spec
        self.tokenizer = modules.tokenizer
        self.spec.configure_tokenizer(self.tokenizer)
        with guard_model_loading(checkpoint.name, device):
            self._text_module = modules.text_module.to(device)
            self._vision_module = modules.vision_module.to(device) if modules.vision_module else None
            self._embedding_table = modules.embedding_table.to(device)

    def tokenize(self, inputs: Sequence[TextInput]) -> list[TokenizedInput]:
        return tokenize_inputs(self.tokenizer, inputs)

    def encode_tokens(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        # Sorting by decreasing length minimizes padding.
        order = np.argsort([-sequence.shape[1] for sequence in sequences], kind="stable")
        sorted_sequences = [sequences[index] for index in order]

        outputs = []
        with tensors.use_device(self._device), torch.no_grad():
            for batch in self._build_batches(sorted_sequences):
                token_ids, token_type_ids, attention_mask = tensors.from_host(batch, self._device)
                outputs.append(self._text_module(self._embedding_table[token_ids], token_type_ids, attention_mask))
            sorted_outputs = tensors.to_host(torch.cat(outputs))
        return sorted_outputs[np.argsort(order)]

    def encode_pixels(self, images: Sequence[np.ndarray]) -> np.ndarray:
        assert self._vision_module
        with tensors.use_device(self._device), torch.no_grad():
            batch = tensors.from_host(np.stack(images), self._device)
            return tensors.to_host(self._vision_module(batch))

    def _build_batches(self, sorted_sequences: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield padded batches of at most `_max_batch_tokens`, from sequences in order of decreasing length."""
        start = 0
        while start < len(sorted_sequences):
            length = sorted_sequences[start].shape[1]
            end = start + self._max_batch_tokens // length
            yield pad_sequences(sorted_sequences[start:end], length, self.spec.pad_token_id)
            start = end
