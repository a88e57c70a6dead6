"""The three encoder types. Each builds its model's inputs, and is downloaded and loaded at its first use."""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from sightrank._util.digests import hash_values
from sightrank._util.forks import PerProcess
from sightrank._util.parallel import map_concurrently
from sightrank._util.progress import report_progress
from sightrank._util.scheduling import yield_to_scheduler
from sightrank._util.threads import get_thread_count
from sightrank.documents.lazy_image import LazyImage
from sightrank.encoders.cache import EmbeddingCache, register_pooling
from sightrank.encoders.config import EncoderConfig, read_encoder_config, read_patch_size
from sightrank.encoders.engine import Engine, TextInput
from sightrank.encoders.spec import EncoderSpec, Role
from sightrank.errors import ModelError
from sightrank.runtime.checkpoint import Checkpoint, find_checkpoint, get_model_name
from sightrank.storage.store import Store
from sightrank.text.chunks import split_into_chunks
from sightrank.text.normalization import collapse_whitespace

logger = logging.getLogger(__name__)

CHUNK_BYTES = 1600  # in UTF-8; about 400 tokens
_MAX_CHUNKS = 6  # per text; the rest of a longer text is not embedded
_MAX_QUERY_CHARACTERS = 2000  # more than any encoder's context; it bounds the cost of tokenization
_BATCH_SIZE = 16  # texts or images between two yield points
_MAX_DECODER_THREADS = 4
_SPACE_ID_LENGTH = 16
_WARM_UP_TEXT = "Which page has the answer?"
_MIN_COSINE_RANGE = 0.05  # bounds the rescaling for a query that resembles _BASELINE_SENTENCES

# The cosine between a query and unrelated text differs by model and by query. These sentences estimate it.
_BASELINE_SENTENCES = (
    "The committee will meet again in the spring.",
    "Add two spoons of sugar and stir until it dissolves.",
    "Page 7. All rights reserved.",
    "The river floods the lower meadows in most winters.",
    "Der Zug nach Hamburg fährt heute von Gleis vier.",
    "La biblioteca cierra los domingos por la tarde.",
    "这家商店每天早上九点开门。",
    "Дети играли во дворе до вечера.",
)


@dataclass(frozen=True)
class PrecomputedEmbeddings:
    """Embeddings that a caller already has, by the digest of their text or image."""

    text: dict[str, np.ndarray] = field(default_factory=dict)
    image: dict[str, np.ndarray] = field(default_factory=dict)


class Encoder:
    """The lazy loading, batching and caching that all encoders share.

    Args:
        source: A hub name or a local directory.
        open_engine: Loads the model. It is called once, at the first use.
        store: The store that caches the embeddings.
    """

    role: ClassVar[Role]
    _tokenizes_documents: ClassVar[bool] = True  # whether it gets enough text to need its whole tokenizer
    _preprocessing_version: ClassVar[str] = ""  # increment it when the same input would give different outputs

    def __init__(self, source: str, open_engine: Callable[[Checkpoint, Role], Engine], store: Store) -> None:
        self._source = source
        self._is_local = Path(source).is_dir()
        self.name = get_model_name(source)
        self._open_engine = open_engine
        self._store = store
        self._load_lock = PerProcess(threading.Lock)
        self._engine: Engine | None = None

    def load(self) -> Engine:
        """Download, compile and load the model, unless it is loaded already.

        Returns:
            The engine that runs it.

        Raises:
            ModelError: The model can't be downloaded, compiled or loaded.
        """
        with self._load_lock():
            if self._engine is None:
                self._engine = self._open_engine(self._checkpoint, self.role)
            return self._engine

    def warm_up(self) -> None:
        """Load the model and run it once, so that the first request costs no more than a later one."""
        if self._tokenizes_documents:
            _ = self.engine.tokenizer
        # Several inputs, because each of the engine's streams prepares its kernels at its own first one.
        self._run_text_model([self.build_query_input(_WARM_UP_TEXT)] * self._warm_up_input_count)

    @property
    def engine(self) -> Engine:
        """The engine. The first access loads the model."""
        return self.load()

    @cached_property
    def embedding_space(self) -> str:
        """The id of the embedding space. Embeddings of one space are comparable, whichever engine computed them."""
        settings = self._get_space_settings()
        return hash_values(self._checkpoint.revision, CHUNK_BYTES, *settings.items())[:_SPACE_ID_LENGTH]

    @cached_property
    def identity(self) -> str:
        """A digest of everything that affects the outputs."""
        return self._compute_identity(self.engine.name)

    def build_query_input(self, query_text: str) -> str:
        """Return the model's input text for a query."""
        return self.engine.spec.query_prompt + _normalize_query(query_text)

    def encode_query(self, query_text: str) -> np.ndarray:
        """Return a query's embedding. It is cached in memory, because retrieval and ranking both need it."""
        embedding = self._cache.get_query_embedding(query_text)
        if embedding is None:
            embedding = self._run_text_model([self.build_query_input(query_text)])[0]
            self._cache.put_query_embedding(query_text, embedding)
        return np.asarray(embedding)

    def get_cached_embeddings(self, digest: str) -> np.ndarray | None:
        """Return the cached embeddings of the text or image with `digest`, or None."""
        return self._cache.get_embeddings(digest)

    def count_tokens(self, inputs: Sequence[TextInput]) -> int:
        """Count the tokens of model inputs after truncation, without padding."""
        return sum(tokenized_input.token_count for tokenized_input in self.engine.tokenize(inputs))

    @property
    def _warm_up_input_count(self) -> int:
        return min(get_thread_count(), _BATCH_SIZE)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return find_checkpoint(self._source)

    @cached_property
    def _config(self) -> EncoderConfig:
        return read_encoder_config(self._checkpoint, self.role)

    @cached_property
    def _cache(self) -> EmbeddingCache:
        return EmbeddingCache(self._store, self.identity)

    def _get_space_settings(self) -> dict[str, object]:
        return self._config.space_settings

    def _compute_identity(self, engine_name: str) -> str:
        return hash_values(self.embedding_space, engine_name + self._preprocessing_version)

    def _run_text_model(self, inputs: Sequence[TextInput]) -> np.ndarray:
        """Return a row for each input: an embedding, or a cross-encoder's logit."""
        has_progress = len(inputs) > _BATCH_SIZE
        batch_outputs = []
        for start in range(0, len(inputs), _BATCH_SIZE):
            if has_progress:
                report_progress("Encoding text", start, len(inputs))
            yield_to_scheduler()
            tokenized_inputs = self.engine.tokenize(inputs[start : start + _BATCH_SIZE])
            sequences = [tokenized_input.sequence for tokenized_input in tokenized_inputs]
            batch_outputs.append(self.engine.encode_tokens(sequences))
        if has_progress:
            report_progress("Encoding text", len(inputs), len(inputs))

        outputs = np.concatenate(batch_outputs)
        self._check_outputs(outputs)
        return outputs

    def _check_outputs(self, outputs: np.ndarray) -> None:
        if not np.isfinite(outputs).all():
            raise ModelError(f'An output of {self.name} is not finite. Try dtype="float32".')

    def _encode_with_cache[T: (str, LazyImage)](
        self,
        items: Sequence[T],
        encode: Callable[[list[T]], list[np.ndarray]],
        precomputed: Mapping[str, np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """Return each item's embeddings. `encode` receives the distinct items that are not precomputed or cached."""
        digests = [hash_values(item) if isinstance(item, str) else item.digest for item in items]
        embeddings_by_digest: dict[str, np.ndarray] = {}
        missing_items: dict[str, T] = {}
        for digest, item in zip(digests, items, strict=True):
            embeddings = precomputed.get(digest) if precomputed else None
            if embeddings is None:
                embeddings = self.get_cached_embeddings(digest)
            if embeddings is None:
                missing_items[digest] = item
            else:
                embeddings_by_digest[digest] = embeddings
        if items:
            hit_count = len(embeddings_by_digest)
            logger.debug("Embedding cache of %s: %d hits, %d misses", self.name, hit_count, len(missing_items))

        if missing_items:
            new_embeddings = dict(zip(missing_items, encode(list(missing_items.values())), strict=True))
            self._cache.put_embeddings(new_embeddings)
            embeddings_by_digest |= new_embeddings
        return [np.asarray(embeddings_by_digest[digest]) for digest in digests]


class TextEncoder(Encoder):
    """A sentence-transformers model."""

    role = "text"
    _preprocessing_version = "2"

    @property
    def embedding_dimension(self) -> int:
        return len(self._baseline_embedding)

    def build_document_inputs(self, text: str) -> list[str]:
        """Return the model's input text for each chunk of `text`."""
        prompt = self.engine.spec.document_prompt
        return [prompt + chunk for chunk in split_text_chunks(text)]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return a float16 matrix for each text, with a row per chunk. The cache is not used."""
        inputs: list[str] = []
        end_offsets = []
        for text in texts:
            inputs += self.build_document_inputs(text)
            end_offsets.append(len(inputs))
        embeddings = self._run_text_model(inputs)
        return [matrix.astype(np.float16) for matrix in np.split(embeddings, end_offsets[:-1])]

    def get_embeddings(
        self, texts: Sequence[str], precomputed: Mapping[str, np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """Return the results of `encode`, from `precomputed` or the cache where possible, and cache the others."""
        return self._encode_with_cache(texts, self.encode, precomputed)

    def rescale_cosines(self, query_text: str, cosines: np.ndarray) -> np.ndarray:
        """Map cosines with `query_text` to a scale on which unrelated text has 0 and the query itself has 1."""
        baseline_cosine = float(self._baseline_embedding @ self.encode_query(query_text))
        cosine_range = max(1 - baseline_cosine, _MIN_COSINE_RANGE)
        return np.asarray((cosines - baseline_cosine) / cosine_range)

    @cached_property
    def _baseline_embedding(self) -> np.ndarray:
        embeddings = np.concatenate(self.get_embeddings(_BASELINE_SENTENCES))
        mean_embedding: np.ndarray = embeddings.mean(0, dtype=np.float32)
        return mean_embedding

    def _get_space_settings(self) -> dict[str, object]:
        """Add the pooling if it was edited in place, since a local revision omits the subdirectory that defines it.

        Adding it unconditionally would invalidate the stored embeddings of every unedited model.
        """
        settings = super()._get_space_settings()
        if not self._is_local:
            return settings
        pooling = self._config.pooling
        original_pooling = register_pooling(self._store, self._checkpoint.revision, pooling)
        if pooling == original_pooling:
            return settings
        return settings | {"pooling": pooling}


class ImageEncoder(Encoder):
    """A SigLIP model, which embeds images and texts in one space."""

    role = "picture"
    _tokenizes_documents = False

    @cached_property
    def tokens_per_image(self) -> int:
        """The number of patches."""
        patches_per_side = self.engine.spec.image_size // read_patch_size(self._checkpoint)
        return patches_per_side**2

    def warm_up(self) -> None:
        super().warm_up()
        image_size = self.engine.spec.image_size
        self.engine.encode_pixels([np.zeros((image_size, image_size, 3), np.uint8)] * self._warm_up_input_count)

    def build_query_input(self, query_text: str) -> str:
        """Return the model's input text for a query or a caption."""
        return _normalize_query(query_text).lower()

    def encode(self, images: Sequence[LazyImage]) -> list[np.ndarray]:
        """Return a float16 embedding for each image. The cache is not used."""
        thread_count = min(_MAX_DECODER_THREADS, get_thread_count())
        pixel_arrays = map_concurrently(partial(_decode_image, self.engine.spec), images, thread_count)
        embeddings: list[np.ndarray] = []
        for batch in itertools.batched(pixel_arrays, _BATCH_SIZE, strict=False):
            yield_to_scheduler()
            batch_embeddings = self.engine.encode_pixels(batch)
            self._check_outputs(batch_embeddings)
            embeddings.extend(batch_embeddings.astype(np.float16))
            report_progress("Encoding images", len(embeddings), len(images))
        return embeddings

    def get_embeddings(
        self, images: Sequence[LazyImage], precomputed: Mapping[str, np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """Return the results of `encode`, from `precomputed` or the cache where possible, and cache the others."""
        return self._encode_with_cache(images, self.encode, precomputed)

    def get_caption_embeddings(self, captions: Sequence[str]) -> list[np.ndarray]:
        """Return a float16 embedding for each caption, from the cache where possible, and cache the others."""
        return self._encode_with_cache(captions, self._encode_captions)

    def load_stored_embedding(self, digest: str) -> bool:
        """Load an image's stored embedding into memory, and return whether there is one.

        A handle has no pixels to encode again, so an embedding under the engine's legacy_name is accepted too.
        """
        if self.get_cached_embeddings(digest) is not None:
            return True
        legacy_name = self.engine.legacy_name
        if legacy_name is None:
            return False

        legacy_cache = EmbeddingCache(self._store, self._compute_identity(legacy_name))
        embedding = legacy_cache.get_embeddings(digest)
        if embedding is None:
            return False
        self._cache.put_embeddings_in_memory(digest, embedding)
        return True

    def compute_logit(self, cosine: float) -> float:
        """Convert the cosine of an image and a text to SigLIP's log-odds that they match."""
        spec = self.engine.spec
        return cosine * spec.logit_scale + spec.logit_bias

    def _encode_captions(self, captions: Sequence[str]) -> list[np.ndarray]:
        inputs = [self.build_query_input(caption) for caption in captions]
        return list(self._run_text_model(inputs).astype(np.float16))


class CrossEncoder(Encoder):
    """A model that scores a query and a passage jointly, so it has no embeddings to cache."""

    role = "cross"
    _preprocessing_version = "2"

    def build_pair_inputs(self, query_text: str, passages: Sequence[str]) -> list[tuple[str, str]]:
        """Return the model's input pair for each passage."""
        query_input = self.build_query_input(query_text)
        return [(query_input, collapse_whitespace(passage)) for passage in passages]

    def score(self, query_text: str, texts: Sequence[str]) -> list[float]:
        """Return the relevance logit of each text."""
        outputs = self._run_text_model(self.build_pair_inputs(query_text, texts))
        logits: list[float] = outputs[:, 0].tolist()
        return logits


@dataclass(frozen=True)
class Encoders:
    """A reranker's encoders. A disabled one is None."""

    text: TextEncoder | None = None
    image: ImageEncoder | None = None
    cross: CrossEncoder | None = None

    @property
    def enabled_encoders(self) -> list[Encoder]:
        return [encoder for encoder in (self.text, self.image, self.cross) if encoder]

    @property
    def names(self) -> dict[str, str]:
        """The name of each enabled encoder, by role."""
        return {encoder.role: encoder.name for encoder in self.enabled_encoders}


def split_text_chunks(text: str) -> list[str]:
    """Split the start of `text` into 1 to _MAX_CHUNKS chunks. UTF-8 bytes predict tokens better than characters do."""
    max_bytes = CHUNK_BYTES * _MAX_CHUNKS
    prefix_bytes = text[:max_bytes].encode()[:max_bytes]
    prefix = prefix_bytes.decode(errors="ignore")
    chunk_count = math.ceil(len(prefix_bytes) / CHUNK_BYTES)
    normalized_chunks = [collapse_whitespace(chunk) for chunk in split_into_chunks(prefix, chunk_count)]
    return normalized_chunks or [""]


def _normalize_query(query_text: str) -> str:
    return collapse_whitespace(query_text[:_MAX_QUERY_CHARACTERS])


def _decode_image(spec: EncoderSpec, image: LazyImage) -> np.ndarray:
    with image.load_within_budget(2 * spec.image_size) as decoded_image:
        return spec.resize_image(decoded_image)
