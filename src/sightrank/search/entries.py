"""Converts a unit to its entry in the index: its stored fields, its terms and its embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sightrank._util.digests import hash_values
from sightrank.documents import text_extraction
from sightrank.documents.extracted_text import ExtractedText
from sightrank.documents.inputs import Content
from sightrank.documents.lazy_image import LazyImage
from sightrank.documents.pdf import PdfPage
from sightrank.documents.units import Unit
from sightrank.encoders.models import Encoders
from sightrank.storage.database import Database
from sightrank.storage.index import Index
from sightrank.storage.index_rows import IndexEntry
from sightrank.storage.store import Store
from sightrank.text.language import is_garbled
from sightrank.text.normalization import TextForm, format_text, normalize_text
from sightrank.text.terms import extract_terms

MAX_OPENING_UNITS = 3

_MIN_TEXT_PAGE_WORDS = 20  # a page with fewer words may be mainly an image
_MAX_OPENING_TERMS = 300


def open_index(database: Database, encoders: Encoders) -> Index:
    """Return the index in `database`, for the embedding spaces of `encoders`."""

    def get_space(role: str) -> str | None:
        encoder = encoders.text if role == "text" else encoders.image
        return encoder.embedding_space if encoder else None

    return Index(database, get_space)


def load_unit_content(unit: Unit, store: Store) -> Content:
    """Return the content of `unit` as the ranker gets it: normalized text, or an image with its extracted text."""
    if isinstance(unit.content, str):
        return Content(format_text(unit.content, TextForm.PARAGRAPHS))
    extracted_text = text_extraction.extract_image_text(unit.content, store.records)
    return Content("", (unit.content,), (extracted_text,))


def serialize_unit(unit: Unit) -> dict[str, Any]:
    """Return the fields that the index stores for `unit`, from which `restore_unit` rebuilds it."""
    if isinstance(unit.content, str):
        return {"place": unit.location, "text": normalize_text(unit.content)}

    extracted_text = unit.content.extracted_text or ExtractedText()
    # The cause of a partial read is stored once, with the document.
    extracted_text = replace(extracted_text, read_warning="")
    return {"place": unit.location, "transcript": extracted_text.to_dict(), "number": unit.content.page_number}


def get_read_warnings(unit: Unit) -> list[str]:
    """Return the cause, if some of the text that was extracted from `unit` is missing."""
    extracted_text = None if isinstance(unit.content, str) else unit.content.extracted_text
    return [extracted_text.read_warning] if extracted_text and extracted_text.read_warning else []


def get_stored_text(fields: Mapping[str, Any]) -> str:
    """Return `Content.all_text` of the unit that is stored with `fields`."""
    if "text" in fields:
        return format_text(fields["text"], TextForm.PARAGRAPHS)
    return ExtractedText.from_dict(fields["transcript"]).text


def extract_stored_terms(fields: Mapping[str, Any]) -> list[str]:
    """Return the terms of the unit that is stored with `fields`."""
    return extract_terms(" ".join([get_stored_text(fields), *fields.get("scene_texts", ())]))


def extract_retrieval_text(content: Content, store: Store) -> str:
    """Return the text of `content` and the scene text in its photos, which is used for retrieval but not for scores."""
    return " ".join([content.all_text, *_extract_scene_texts(content, store)])


def collect_opening_terms(term_lists: Sequence[Sequence[str]]) -> list[str]:
    """Return a document's first terms, which usually include its title, author and date. A single unit has none."""
    if len(term_lists) <= 1:
        return []
    terms = [term for unit_terms in term_lists[:MAX_OPENING_UNITS] for term in unit_terms]
    return terms[:_MAX_OPENING_TERMS]


def build_final_entry(content: Content, number: int, fields: dict[str, Any], store: Store) -> IndexEntry:
    """Build the entry, without embeddings, of the unit that has `content`, `number` from 1, and `fields`."""
    return _build_entry(content, number, fields, _extract_scene_texts(content, store))


def build_first_stage_entry(unit: Unit, number: int, store: Store) -> IndexEntry:
    """Build the entry of `unit` without embeddings and without pixels. If its text depends on those, it needs OCR.

    Raises:
        InputError: A page's text layer can't be read.
    """
    image = unit.content
    if isinstance(image, str):
        return _build_entry(load_unit_content(unit, store), number, serialize_unit(unit))

    final_text = text_extraction.get_cached_text(image, store.records) or text_extraction.extract_layer_text(image)
    image.extracted_text = final_text or _extract_provisional_text(image)
    entry = _build_entry(load_unit_content(unit, store), number, serialize_unit(unit))
    entry.needs_ocr = final_text is None or _may_have_scene_text(final_text)
    if final_text is None:  # OCR shows whether it is mainly an image
        entry.roles -= {"picture"}
    return entry


class Embedder:
    """Computes embeddings, unless one of `indexes` has them for the same text or image.

    Args:
        indexes: The indexes whose embeddings are reused.
        encoders: The encoders for all other embeddings.
        caches_embeddings: Whether new embeddings are also cached, as a temporary index needs.
    """

    def __init__(self, indexes: Sequence[Index], encoders: Encoders, *, caches_embeddings: bool = False) -> None:
        self._indexes = indexes
        self._encoders = encoders
        self._caches_embeddings = caches_embeddings

    def attach_indexed_embeddings(self, entry: IndexEntry) -> None:
        """Give `entry` those of its embeddings that are indexed, such as an unchanged page's in a changed file."""
        if "text" in entry.roles:
            entry.text_embeddings = self._find_embedding("text", entry.text_digest)
        if "picture" in entry.roles:
            entry.image_embedding = self._find_embedding("picture", entry.image_digest)

    def embed_texts(self, texts: Sequence[tuple[str | None, str]]) -> list[np.ndarray]:
        """Return the embeddings of each of `texts`, which are pairs of a digest and its text."""
        encoder = self._encoders.text
        assert encoder is not None
        embeddings = self._find_embeddings("text", [digest for digest, _ in texts])
        new_texts = {digest: text for digest, text in texts if digest not in embeddings}
        if new_texts:
            encode = encoder.get_embeddings if self._caches_embeddings else encoder.encode
            embeddings.update(zip(new_texts, encode(list(new_texts.values())), strict=True))
        return [embeddings[digest] for digest, _ in texts]

    def embed_images(self, images: Sequence[LazyImage]) -> list[np.ndarray]:
        """Return the embedding of each of `images`, or raise `InputError` if one can't be rendered or decoded."""
        encoder = self._encoders.image
        assert encoder is not None
        embeddings = self._find_embeddings("picture", [image.digest for image in images])
        new_images = {}
        for image in images:
            if image.digest not in embeddings:
                cached_embedding = encoder.get_cached_embeddings(image.digest)
                if cached_embedding is None:
                    new_images[image.digest] = image
                else:
                    embeddings[image.digest] = np.asarray(cached_embedding)
        if new_images:
            encode = encoder.get_embeddings if self._caches_embeddings else encoder.encode
            embeddings.update(zip(new_images, encode(list(new_images.values())), strict=True))
        return [embeddings[image.digest] for image in images]

    def _find_embeddings(self, role: str, digests: Sequence[str | None]) -> dict[str | None, np.ndarray]:
        embeddings = {digest: self._find_embedding(role, digest) for digest in digests}
        return {digest: embedding for digest, embedding in embeddings.items() if embedding is not None}

    def _find_embedding(self, role: str, digest: str | None) -> np.ndarray | None:
        for index in self._indexes:
            embedding = index.find_embedding(role, str(digest))
            if embedding is not None:
                return embedding
        return None


class IndexEntryBuilder:
    """A builder of entries that have no pending stage, for a temporary index. `Embedder` describes its arguments.

    It defers text embeddings to batches, so that short texts keep every core busy.
    """

    def __init__(
        self, indexes: Sequence[Index], encoders: Encoders, store: Store, *, caches_embeddings: bool = False
    ) -> None:
        self._embedder = Embedder(indexes, encoders, caches_embeddings=caches_embeddings)
        self._encoders = encoders
        self._store = store
        self._pending_texts: list[tuple[IndexEntry, str]] = []

    def build_entry(self, content: Content, number: int, fields: dict[str, Any]) -> tuple[IndexEntry, set[str]]:
        """Build the entry of one unit. It has no text embeddings until `encode_pending_texts` is called.

        Args:
            content: The unit's content.
            number: The unit's number in its document, from 1.
            fields: The result of `serialize_unit`.

        Returns:
            The entry, and the roles of the encoders that apply to it, whether they are enabled or not.

        Raises:
            InputError: An image can't be rendered or decoded.
        """
        entry = build_final_entry(content, number, fields, self._store)
        image = _select_image_to_embed(content)
        if image is not None and self._encoders.image:
            (entry.image_embedding,) = self._embedder.embed_images([image])
        if "text" in entry.roles and self._encoders.text:
            self._pending_texts.append((entry, content.all_text))
        return entry, set(entry.roles)

    def encode_pending_texts(self) -> None:
        """Set the text embeddings of the entries that were built since the last call."""
        pending_texts = self._pending_texts
        self._pending_texts = []
        if not pending_texts:
            return
        all_embeddings = self._embedder.embed_texts([(entry.text_digest, text) for entry, text in pending_texts])
        for (entry, _), embeddings in zip(pending_texts, all_embeddings, strict=True):
            entry.text_embeddings = embeddings


def _build_entry(content: Content, number: int, fields: dict[str, Any], scene_texts: Sequence[str] = ()) -> IndexEntry:
    text = content.all_text
    text_digest = hash_values(text) if text else None
    image_digest = content.images[0].digest if content.images else None
    terms = extract_terms(" ".join([text, *scene_texts]))
    if scene_texts:
        fields = fields | {"scene_texts": list(scene_texts)}

    roles = set()
    if _has_text_to_embed(content):
        roles.add("text")
    if _select_image_to_embed(content) is not None:
        roles.add("picture")
    return IndexEntry(number, fields, terms, text_digest, image_digest, roles=frozenset(roles))


def _extract_provisional_text(image: LazyImage) -> ExtractedText:
    """Return the text by which `image` is found until its OCR: its text layer, however short, unless it is garbled."""
    if not isinstance(image, PdfPage):
        return ExtractedText()
    provisional_text = text_extraction.extract_provisional_text(image)
    return provisional_text or ExtractedText("" if is_garbled(image.text) else image.text, is_page=True)


def _extract_scene_texts(content: Content, store: Store) -> list[str]:
    texts = []
    for image, extracted_text in zip(content.images, content.extracted_texts, strict=True):
        if _may_have_scene_text(extracted_text):
            texts.append(text_extraction.extract_scene_text(image, store.records))
    return list(filter(None, texts))


def _may_have_scene_text(extracted_text: ExtractedText) -> bool:
    return not extracted_text.is_page and not extracted_text.lines


def _has_text_to_embed(content: Content) -> bool:
    if content.text:
        return True
    return any(extracted_text.is_page and extracted_text.text for extracted_text in content.extracted_texts)


def _select_image_to_embed(content: Content) -> LazyImage | None:
    for image, extracted_text in zip(content.images, content.extracted_texts, strict=True):
        if _needs_image_embedding(image, extracted_text):
            return image
    return None


def _needs_image_embedding(image: LazyImage, extracted_text: ExtractedText) -> bool:
    """Return whether `image` is a photo, or a page with graphics and little text."""
    if not extracted_text.is_page:
        return True
    words = extracted_text.text.split(maxsplit=_MIN_TEXT_PAGE_WORDS)
    if len(words) >= _MIN_TEXT_PAGE_WORDS or extracted_text.is_blank:
        return False
    return not isinstance(image, PdfPage) or image.text_layer.has_artwork
