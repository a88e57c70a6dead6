"""The values that are written to the index, and the rows that are read from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


@dataclass
class IndexEntry:
    """A unit (a page, an image or a passage) to add to the index."""

    number: int  # from 1
    fields: dict[str, Any]  # its location in the file, and its text
    terms: Sequence[str]
    text_digest: str | None
    image_digest: str | None
    text_embeddings: np.ndarray | None = None
    image_embedding: np.ndarray | None = None
    roles: frozenset[str] = frozenset()  # of the encoders that apply to it; an embedding that it lacks becomes pending
    needs_ocr: bool = False  # whether its text is provisional


@dataclass
class IndexDocument:
    """A parsed file to add to the index."""

    key: str  # a hash of `digest` and the parser's id
    digest: str  # of the file's bytes
    # The version of each component that processed it. For an encoder role, that is a list of spaces.
    component_versions: dict[str, Any]
    unit_count: int  # of its units, including those that failed
    omissions: list[str]  # the cause for each part that was omitted
    entries: list[IndexEntry] = field(default_factory=list)
    opening_terms: Sequence[str] = ()  # the terms at its start


class FileRow(NamedTuple):
    """A stored file, joined with its document."""

    target: str  # its real path, which differs from its path if it is a link
    state: str  # empty after a transient failure
    device_chain: str  # the hashed device id of each ancestor directory, to recognize an unmounted drive
    document_id: int | None
    failure: str | None
    component_versions: str | None = None  # the document's, as JSON
    omissions: Sequence[str] = ()  # the document's


class DocumentRow(NamedTuple):
    """A stored document."""

    document_id: int
    component_versions: dict[str, Any]


class StoredUnit(NamedTuple):
    """A stored unit, joined with its document. The embeddings are little-endian float16."""

    file_digest: str  # of the file
    unit_count: int
    text_digest: str | None
    image_digest: str | None
    fields: dict[str, Any]
    text_embeddings: bytes | None
    image_embedding: bytes | None


class UnitFeatures(NamedTuple):
    """The values of a stored unit that retrieval needs. The embeddings are little-endian float16."""

    unit_id: int
    term_count: int
    image_embedding: bytes | None
    text_embeddings: bytes | None
