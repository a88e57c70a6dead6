"""SmolVLM's input side: the chat template, image tiles and the vision encoder."""

import itertools
from collections.abc import Sequence

import numpy as np
import xxhash
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sightrank._util.digests import hash_values
from sightrank.documents.lazy_image import LazyImage
from sightrank.vlm.batched.engine import Array
from sightrank.vlm.chat import ChatTokenizer, Message
from sightrank.vlm.smolvlm.config import SmolVlmConfig
from sightrank.vlm.smolvlm.engine import SmolVlmEngine
from sightrank.vlm.smolvlm.tiling import IMAGE_TOKEN, ImageTiler, Tiles, count_tiles, stack_tiles

_TILING_VERSION = 1  # part of cache keys; increment it when an image would give different tiles
_MAX_BLANK_TILES = 16  # the colors whose embeddings are kept


class SmolVlmFrontend:
    """A `Frontend` whose preprocessed images and image embeddings both have the layout of `Tiles`."""

    image_token = IMAGE_TOKEN
    persists_kv_caches = True

    def __init__(self, engine: SmolVlmEngine, revision: str, max_side: int) -> None:
        config = engine.config
        self._engine = engine
        self._tiler = ImageTiler(config.tile_size, config.tokens_per_tile, max_side)
        self._blank_tile_embeddings: dict[str, Array] = {}

        self.chat_tokenizer = _build_chat_tokenizer(config)
        self.context_length = config.context_length
        self.vocabulary_size = config.vocabulary_size
        self.cache_namespace = hash_values(revision, engine.name, _TILING_VERSION, max_side)

    def preprocess_image(self, image: LazyImage) -> Tiles:
        return self._tiler.split_image(image)

    def estimate_cost(self, image_input: Tiles) -> int:
        return count_tiles(image_input)

    def encode_images(self, image_inputs: Sequence[Tiles]) -> list[Tiles]:
        tile_embeddings = self._encode_tiles(stack_tiles(image_inputs))

        image_embeddings: list[Tiles] = []
        start = 0
        for tiles in image_inputs:
            stop = start + count_tiles(tiles)
            # Copied, because a view would keep the whole batch in memory.
            embeddings = self._engine.xp.asarray(tile_embeddings[start:stop], copy=True)
            start = stop

            grid, _ = tiles
            row_count, column_count = grid.shape[:2]
            grid_tile_count = row_count * column_count
            grid_embeddings = embeddings[:grid_tile_count].reshape(row_count, column_count, *embeddings.shape[1:])
            image_embeddings.append((grid_embeddings, embeddings[grid_tile_count:]))
        return image_embeddings

    def expand_image_tokens(self, text: str, image_embeddings: Sequence[Tiles]) -> str:
        return self._tiler.expand_image_tokens(text, image_embeddings)

    def flatten_embeddings(self, embeddings: Tiles) -> list[Array]:
        return [array.reshape(-1, self._engine.config.hidden_size) for array in embeddings]

    def compute_position_ids(self, token_ids: np.ndarray, image_embeddings: Sequence[Tiles]) -> np.ndarray:
        return np.arange(len(token_ids))[None]

    def _encode_tiles(self, tiles: np.ndarray) -> Array:
        """Return the embeddings of `tiles`. Identical tiles are encoded once, and a blank one once for all images."""
        digests = [xxhash.xxh3_128_hexdigest(tile.tobytes()) for tile in tiles]
        embeddings_by_digest = dict(self._blank_tile_embeddings)
        index_by_digest = {digest: index for index, digest in enumerate(digests)}
        new_indices = [index for digest, index in index_by_digest.items() if digest not in embeddings_by_digest]

        xp = self._engine.xp
        for indices in itertools.batched(new_indices, self._engine.max_vision_batch_cost, strict=False):
            batch_embeddings = self._engine.run_vision_encoder(tiles[list(indices)])
            for index, embeddings in zip(indices, batch_embeddings, strict=True):
                embeddings_by_digest[digests[index]] = embeddings
                if len(self._blank_tile_embeddings) < _MAX_BLANK_TILES and _has_one_color(tiles[index]):
                    self._blank_tile_embeddings[digests[index]] = xp.asarray(embeddings, copy=True)
        return xp.stack([embeddings_by_digest[digest] for digest in digests])


def _has_one_color(tile: np.ndarray) -> bool:
    first_row = tile[0]
    return bool((first_row == first_row[0]).all() and (tile == first_row).all())


def _build_chat_tokenizer(config: SmolVlmConfig) -> ChatTokenizer:
    """Apply the chat template with Jinja directly, so that the OpenVINO engine doesn't import transformers."""
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(config.chat_template)

    def apply_template(messages: list[Message], add_generation_prompt: bool) -> str:
        return template.render(messages=messages, add_generation_prompt=add_generation_prompt, **config.special_tokens)

    return ChatTokenizer(apply_template, config.tokenizer_json)
