"""Detects the same page in several documents, so that it is one hit."""

from collections.abc import Sequence

import numpy as np

from sightrank._util.digests import hash_values
from sightrank.documents.lazy_image import LazyImage
from sightrank.errors import InputError
from sightrank.search.scope import RetrievedCandidate
from sightrank.storage.keys import (
    ThumbnailKey,
)
from sightrank.storage.store import Store

_THUMBNAIL_SIDE = 128
_MAX_PIXEL_DIFFERENCE = 23  # of 255, between two thumbnails of one page


def merge_if_duplicate(candidate: RetrievedCandidate, selected: Sequence[RetrievedCandidate], store: Store) -> bool:
    """Return whether one of `selected` already stands for `candidate`, and if so record it as that one's duplicate."""
    for other in selected:
        if other is candidate or candidate in other.duplicates:
            return True
        if _is_same_page(candidate, other, store):
            other.duplicates.append(candidate)
            return True
    return False


def _is_same_page(left: RetrievedCandidate, right: RetrievedCandidate, store: Store) -> bool:
    """Compare digests, and then thumbnails, because pages with the same text may show different charts."""
    if left.row.image_digest and left.row.image_digest == right.row.image_digest:
        return True
    if not left.row.text_digest or left.row.text_digest != right.row.text_digest:
        return False
    if not left.content.images or not right.content.images:
        return left.content.images == right.content.images

    try:
        left_pixels = _render_thumbnail(left.content.images[0], store)
        right_pixels = _render_thumbnail(right.content.images[0], store)
    except InputError:
        return False
    if left_pixels.shape != right_pixels.shape:
        return False
    return bool(np.abs(left_pixels - right_pixels).max() <= _MAX_PIXEL_DIFFERENCE)


def _render_thumbnail(image: LazyImage, store: Store) -> np.ndarray:
    key = ThumbnailKey(hash_values("small", image.digest))
    pixels = store.memory_cache.get(key)
    if pixels is None:
        pixels = np.asarray(image.load_downscaled(_THUMBNAIL_SIDE), np.int16)
        store.memory_cache.put(key, pixels, pixels.nbytes, [image.owner])
    return pixels
