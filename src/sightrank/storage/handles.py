"""Handles: keys that stand for prepared candidates."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from sightrank.documents.extracted_text import ExtractedText
from sightrank.documents.inputs import Content, Handle
from sightrank.documents.lazy_image import LazyImage
from sightrank.documents.text_extraction import extract_image_text, extract_layer_text, get_cached_text
from sightrank.errors import HandleError, LimitError
from sightrank.storage.keys import CacheKey
from sightrank.storage.origins import build_origins
from sightrank.storage.records import RecordStore
from sightrank.storage.schema import Record, is_handle_record
from sightrank.storage.store import Store
from sightrank.storage.tiers import Tier

_HANDLE_KEY_PATTERN = re.compile("[0-9a-f]{64}")
_BYTES_PER_PIXEL = 4  # Pillow pads RGB


class _SourceKey(CacheKey[Content]):
    """The content of a handle with its pixels, from which evicted image embeddings can be recomputed."""

    tier = Tier.SOURCES


class _HandleImage(LazyImage):
    """An image of which only the extracted text and the models' outputs are stored, never the pixels."""

    has_pixels = False

    def __init__(self, image_record: dict[str, Any], name: str, records: RecordStore) -> None:
        self.name = name
        self.digest = image_record["digest"]
        self.size = tuple(image_record["size"])
        self.page_number = image_record.get("number")
        self.extracted_text = self._load_extracted_text(image_record, records)

    def load(self, max_side: int | None = None) -> NoReturn:
        raise _build_expired_error(self.name)

    def _load_extracted_text(self, image_record: dict[str, Any], records: RecordStore) -> ExtractedText:
        if "transcript" in image_record:
            return ExtractedText.from_dict(image_record["transcript"])

        # A deferred handle has only the text layer, as has every handle of release 0.2.0.
        ocr_text = get_cached_text(self, records)
        if ocr_text is not None:
            return ocr_text
        layer_text = image_record["text"]
        return ExtractedText(layer_text, is_page=True if layer_text else None)


def save_handles(store: Store, contents: Sequence[Content], is_prepared: Callable[[Content], bool]) -> None:
    """Store a handle for each of `contents`. Its key is the content's digest.

    Args:
        store: The store that holds the handles.
        contents: The candidates.
        is_prepared: Returns whether the VLM's image embeddings of a content are cached.

    Raises:
        LimitError: The cache is too small to hold all the handles at once.
    """
    source_sizes = _measure_source_bytes(contents)
    _store_records(store, contents)

    # Beyond their tier's share of the budget, sources would evict the image embeddings that they are a fallback for.
    do_sources_fit = sum(source_sizes) <= store.memory_cache.budget_bytes / len(Tier)
    for content, size_bytes in zip(contents, source_sizes, strict=True):
        if not content.images or not all(image.has_pixels for image in content.images):
            continue
        if do_sources_fit or not is_prepared(content):
            store.memory_cache.put(_SourceKey(content.digest), content, size_bytes, content.owners)

    usable_count = sum(_is_usable(store, content, is_prepared) for content in contents)
    if usable_count < len(contents):
        raise LimitError(
            f"The list doesn't fit the cache: only {usable_count:,} of its {len(contents):,} handles would work. "
            "Prepare fewer candidates, raise memory_gb, or set cache_dir with a large enough disk_gb."
        )


def resolve_handle(store: Store, handle: Handle, name: str) -> Content:
    """Load the content that `handle` stands for.

    Args:
        store: The store that holds the handle.
        handle: The result of `Reranker.prepare`.
        name: The candidate's name in error messages.

    Returns:
        The content. Its images have pixels only while its source is in the memory cache.

    Raises:
        HandleError: The key is malformed, or the handle is no longer stored.
    """
    if not isinstance(handle.key, str) or not _HANDLE_KEY_PATTERN.fullmatch(handle.key):
        raise HandleError(f"The handle of {name} is not one that prepare() returned.")

    source = store.memory_cache.get(_SourceKey(handle.key))
    if source is not None:
        return source

    record = store.records.get_record(handle.key)
    if not is_handle_record(record):
        raise _build_expired_error(name)
    images = tuple(_HandleImage(image_record, name, store.records) for image_record in record["pictures"])
    extracted_texts = tuple(extract_image_text(image, store.records) for image in images)
    return Content(record["text"], images, extracted_texts)


def _build_expired_error(name: str) -> HandleError:
    return HandleError(f"The handle of {name} is no longer stored. Prepare the candidate again.")


def _store_records(store: Store, contents: Sequence[Content]) -> None:
    records = []
    files_by_owner = []
    for content in contents:
        value = {"text": content.text, "pictures": [_serialize_image(image) for image in content.images]}
        records.append(Record(content.digest, value, content.owners))
        files_by_owner += list(content.files_by_owner)
    store.records.put_records(records, build_origins(files_by_owner, is_handle=True))


def _serialize_image(image: LazyImage) -> dict[str, object]:
    """Serialize for a handle's record, without running OCR. The keys are a stored format."""
    image_record: dict[str, object] = {"digest": image.digest, "size": image.size, "number": image.page_number}
    extracted_text = image.extracted_text or extract_layer_text(image)
    if extracted_text is None:
        image_record["text"] = image.text
    else:
        image_record["transcript"] = extracted_text.to_dict()
    return image_record


def _measure_source_bytes(contents: Sequence[Content]) -> list[int]:
    """Return the size of each content in memory. Images that share a buffer, as a PDF's pages do, split its size."""
    reference_counts: Counter[int] = Counter()
    for content in contents:
        reference_counts.update(id(image.retained_data) for image in content.images)

    sizes = []
    for content in contents:
        image_bytes = sum(
            _measure_buffer_bytes(image) // reference_counts[id(image.retained_data)] for image in content.images
        )
        sizes.append(image_bytes + len(content.all_text))
    return sizes


def _measure_buffer_bytes(image: LazyImage) -> int:
    buffer = image.retained_data
    if isinstance(buffer, bytes):
        return len(buffer)
    return _BYTES_PER_PIXEL * buffer.width * buffer.height


def _is_usable(store: Store, content: Content, is_prepared: Callable[[Content], bool]) -> bool:
    if store.memory_cache.touch(_SourceKey(content.digest)) is not None:
        return True
    if store.records.get_record(content.digest) is None:
        return False
    return not content.images or is_prepared(content)
