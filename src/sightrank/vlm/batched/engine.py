"""The two protocols that a model family implements for the batched backend."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from sightrank.documents.lazy_image import LazyImage
from sightrank.errors import ModelError
from sightrank.vlm.chat import ChatTokenizer

Array = Any  # of the engine's array library, on the engine's device
type KvCache = tuple[Array, ...]  # of one sequence; the first array has the shape (2 × layers, 1, heads, tokens, …)
type ImageEmbeddings = tuple[Array, ...]  # the vision encoder's output for one image, in the frontend's layout

KV_TOKEN_AXIS = 3
IMAGE_TOKEN_ID = -1  # replaces the tokenizer's id of the image placeholder


@dataclass(frozen=True)
class DecoderBatch:
    """The input of one prefill step. Each row continues a KV cache, and is padded on the right.

    Attributes:
        token_ids: Of shape (rows, tokens). The id -1 - n selects row n of the concatenated `image_embeddings`.
        position_ids: Of shape (axes, rows, tokens), relative to the end of each KV cache, and -1 in the padding.
        lengths: The number of tokens in each row, without its padding.
        extends_kv_cache: For each row, whether the caller needs the KV cache that includes its tokens.
        output_indices: The indices into the flattened `token_ids` whose hidden states the caller needs.
    """

    token_ids: np.ndarray
    image_embeddings: list[Array]
    position_ids: np.ndarray
    lengths: list[int]
    kv_caches: list[KvCache]
    extends_kv_cache: list[bool]
    output_indices: np.ndarray


class Engine(Protocol):
    """A model's decoder and LM head. Results stay on the device until `to_host` copies them."""

    device: str
    dtype: str
    xp: ModuleType  # numpy or torch, named as in the array API standard
    empty_kv_cache: KvCache
    max_vision_batch_cost: int  # the budget of a vision encoder batch, in the units of `Frontend.estimate_cost`
    max_batch_tokens: int
    max_group_size: int  # the number of prompts whose KV caches are in memory at once, whatever the store's budget

    def use_device(self) -> AbstractContextManager[None]:
        """Return the context manager for all work on the engine's arrays. It raises failures as `ModelError`."""

    def get_padded_length(self, cache_length: int, uses_adapter: bool) -> int:
        """Return the tokens that a KV cache occupies in a batch. Only caches of one padded length share a batch."""

    def run_decoder(self, batch: DecoderBatch, uses_adapter: bool) -> tuple[list[KvCache], Array]:
        """Run the decoder. Return each row's KV cache, and the hidden states at `batch.output_indices`.

        A row that doesn't set `extends_kv_cache` gets its input cache back.
        """

    def run_lm_head(self, hidden_states: Array, target_ids: np.ndarray) -> Array:
        """Return the log-probabilities of `target_ids`, which has one row for each of `hidden_states`."""

    def to_host(self, array: Array) -> np.ndarray: ...

    def from_host(self, array: np.ndarray) -> Array: ...


class Frontend(Protocol):
    """A model family's input side: the chat template, image preprocessing, the vision encoder and position ids."""

    chat_tokenizer: ChatTokenizer
    context_length: int
    vocabulary_size: int
    image_token: str  # the placeholder for an image in the template's output, and for each of its tokens
    cache_namespace: str  # a digest of every setting that changes an image embedding or a KV cache
    persists_kv_caches: bool  # whether the KV caches of prefixes are also written to disk

    def preprocess_image(self, image: LazyImage) -> Any:
        """Return the vision encoder's input for `image`. Several threads call this at once."""

    def estimate_cost(self, image_input: Any) -> int:
        """Return how much of `Engine.max_vision_batch_cost` a preprocessed image takes."""

    def encode_images(self, image_inputs: Sequence[Any]) -> list[ImageEmbeddings]:
        """Run the vision encoder on preprocessed images."""

    def expand_image_tokens(self, text: str, image_embeddings: Sequence[ImageEmbeddings]) -> str:
        """Replace each image's placeholder in `text` with all its tokens."""

    def flatten_embeddings(self, embeddings: ImageEmbeddings) -> list[Array]:
        """Return arrays that together have one row for each of the image's tokens."""

    def compute_position_ids(self, token_ids: np.ndarray, image_embeddings: Sequence[ImageEmbeddings]) -> np.ndarray:
        """Return zero-based position ids of shape (axes, tokens). Image tokens are `IMAGE_TOKEN_ID` in `token_ids`."""


def get_cache_length(kv_cache: KvCache) -> int:
    """Return the number of tokens that `kv_cache` covers."""
    return int(kv_cache[0].shape[KV_TOKEN_AXIS])


def is_out_of_memory(error: ModelError) -> bool:
    """Return whether the host ran out of memory, or the message says that CUDA or MPS did."""
    return isinstance(error.__cause__, MemoryError) or "out of memory" in str(error)
