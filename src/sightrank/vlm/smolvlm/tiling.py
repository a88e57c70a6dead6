"""Splits an image for SmolVLM: into a grid of square tiles, an overview of the whole image in one tile, or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from sightrank.documents.lazy_image import LazyImage

IMAGE_TOKEN = "<image>"
_DELIMITER_TOKEN = "<fake_token_around_image>"
_OVERVIEW_TOKEN = "<global-img>"
_MAX_TILES_PER_SIDE = 6  # the vocabulary has no tokens for further rows or columns
_ROUNDING_OFFSET = 0.7  # a side gets another tile once it overflows by 0.3 tiles

# The grid, of shape (rows, columns, …), and the overview, of shape (0 or 1, …). Both hold pixels or embeddings.
type Tiles = tuple[Any, ...]


@dataclass(frozen=True)
class ImageTiler:
    """The tiling of images at one resolution. `tile_size` and `max_side` are in pixels."""

    tile_size: int
    tokens_per_tile: int
    max_side: int

    def compute_grid_shape(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Return the (rows, columns) that best fit a (width, height). The stock processor rounds up and upscales."""
        tiles_per_pixel = min(1.0, self.max_side / max(image_size)) / self.tile_size
        width, height = image_size
        return _round_tile_count(height * tiles_per_pixel), _round_tile_count(width * tiles_per_pixel)

    def split_image(self, image: LazyImage) -> Tiles:
        """Resize and split `image` into uint8 tiles of shape (height, width, 3)."""
        tile_size = self.tile_size
        with image.load_within_budget(self.max_side) as decoded_image:
            row_count, column_count = self.compute_grid_shape(decoded_image.size)
            grid_size = (column_count * tile_size, row_count * tile_size)
            resized_image = decoded_image.resize(grid_size, Image.Resampling.LANCZOS, reducing_gap=2)
        del decoded_image  # it may be much larger than the tiles, and several threads split images at once
        grid = np.asarray(resized_image).reshape(row_count, tile_size, column_count, tile_size, 3).swapaxes(1, 2)

        if row_count * column_count == 1:  # the only tile is the overview
            empty_grid = grid[:0]
            return empty_grid, grid[0]
        if not image.has_overview_tile:
            empty_overview = grid[0, :0]
            return grid, empty_overview
        overview = resized_image.resize((tile_size, tile_size), Image.Resampling.LANCZOS)
        return grid, np.asarray(overview)[None]

    def expand_image_tokens(self, text: str, tiled_images: Sequence[Tiles]) -> str:
        """Replace each image's placeholder in `text` with all its tokens, as `Idefics3Processor` does."""
        expanded_text, *following_texts = text.split(IMAGE_TOKEN)
        for tiles, following_text in zip(tiled_images, following_texts, strict=True):
            expanded_text += self._format_image_tokens(tiles) + following_text
        return expanded_text

    def _format_image_tokens(self, tiles: Tiles) -> str:
        grid, overview = tiles
        row_count, column_count = grid.shape[:2]
        tile_tokens = IMAGE_TOKEN * self.tokens_per_tile

        text = ""
        for row in range(1, row_count + 1):
            for column in range(1, column_count + 1):
                text += f"{_DELIMITER_TOKEN}<row_{row}_col_{column}>{tile_tokens}"
            text += "\n"
        if row_count:
            text += "\n"
        if len(overview):
            text += f"{_DELIMITER_TOKEN}{_OVERVIEW_TOKEN}{tile_tokens}"
        return text + _DELIMITER_TOKEN


def count_tiles(tiles: Tiles) -> int:
    """Count the tiles of the grid and the overview."""
    grid, overview = tiles
    return int(grid.shape[0] * grid.shape[1] + len(overview))


def stack_tiles(tiled_images: Sequence[Tiles]) -> np.ndarray:
    """Return the pixels of all tiles in prompt order, with the shape (tiles, height, width, 3)."""
    arrays = []
    for grid, overview in tiled_images:
        arrays.append(grid.reshape(-1, *grid.shape[2:]))
        arrays.append(overview)
    return np.concatenate(arrays)


def _round_tile_count(side_in_tiles: float) -> int:
    tile_count = int(side_in_tiles + _ROUNDING_OFFSET)
    return min(max(1, tile_count), _MAX_TILES_PER_SIDE)
