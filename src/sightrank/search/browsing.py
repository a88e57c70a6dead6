"""Opens an indexed page, image or passage for display."""

from dataclasses import dataclass
from typing import Any

from sightrank.documents.files import build_unit_candidate
from sightrank.documents.inputs import Content
from sightrank.documents.scanning import DiscoveredFile
from sightrank.search import entries
from sightrank.search.indexer import IndexedFile
from sightrank.search.units import restore_unit
from sightrank.storage.index import Index
from sightrank.storage.index_rows import StoredUnit
from sightrank.storage.schema import UNIT_BITS
from sightrank.storage.store import Store


@dataclass(frozen=True)
class UnitView:
    """A unit's content, and its position in its file.

    Attributes:
        file: The file that contains the unit.
        content: The unit's text, or its image with the extracted text.
        metadata: As in a search's `Hit.metadata`.
        previous_number: The number of the preceding unit, or None for the file's first unit.
        next_number: The number of the following unit, or None for the file's last unit.
    """

    file: DiscoveredFile
    content: Content
    metadata: dict[str, Any]
    previous_number: int | None
    next_number: int | None


def open_unit(index: Index, indexed_file: IndexedFile, unit_number: int, store: Store) -> UnitView | None:
    """Read one unit of a file from the index. The file itself is opened only when the image is loaded.

    Args:
        index: The index that contains `indexed_file`.
        indexed_file: A file that the caller may serve.
        unit_number: The unit's position in the file, from 1.
        store: The cache of extracted texts.

    Returns:
        The unit, or None if the file has no unit with that number.

    Raises:
        DamagedIndexError: A row of the index fails its checksum.
    """

    def read_row(number: int) -> StoredUnit | None:
        return index.read_unit((indexed_file.document_id << UNIT_BITS) + number)

    row = read_row(unit_number)
    if row is None:
        return None

    file = indexed_file.file
    unit = restore_unit(file, unit_number, row)
    candidate = build_unit_candidate(file.path, unit, unit_number, row.unit_count)
    return UnitView(
        file=file,
        content=entries.load_unit_content(unit, store),
        metadata=dict(candidate.metadata or {}),
        previous_number=unit_number - 1 if read_row(unit_number - 1) else None,
        next_number=unit_number + 1 if read_row(unit_number + 1) else None,
    )
