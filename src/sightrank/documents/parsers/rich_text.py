"""Parses Word documents, RTF, EPUB and legacy PowerPoint files with anydoc."""

from collections.abc import Iterator, Sequence

import anydoc

from sightrank.documents.parsers import PASSWORD_REQUIRED_MESSAGE, Location, Part, PartType, ooxml
from sightrank.documents.parsers.package import is_archive, open_archive
from sightrank.documents.parsers.rows import Row, format_table, has_empty_cells
from sightrank.errors import InputError, LimitError

_OMITTED_DOCX_TYPES = ("header", "footer", "comments")  # the relationship types that anydoc doesn't read


def parse_document(data: bytes) -> Iterator[Part]:
    """Yield the document's parts. anydoc detects the format from `data`, so an RTF file named .doc is parsed too."""
    archive = open_archive(data) if is_archive(data) else None
    try:
        document = anydoc.to_document(data)
    except anydoc.EncryptedError:
        raise InputError(PASSWORD_REQUIRED_MESSAGE) from None
    except anydoc.ResourceLimitError as error:
        raise LimitError(f"is past a limit of its parser: {error}.") from None

    reader = _DocumentReader(document)
    yield from reader.read_blocks(document.blocks)
    yield from reader.read_unreferenced_images()

    if archive and anydoc.format_from_bytes(data) == "docx":
        location: Location = {"section": "headers, footers and comments"}
        yield from ooxml.parse_related_members(
            archive, ooxml.find_main_member(archive), location, text_types=_OMITTED_DOCX_TYPES, include_images=False
        )


class _DocumentReader:
    """The state of one traversal of anydoc's document tree."""

    def __init__(self, document: anydoc.Document) -> None:
        self._assets = document.assets
        self._unreferenced_asset_ids = set(range(len(self._assets)))
        self._pending_footnotes = {footnote.id: footnote.blocks for footnote in document.notes}
        self._deferred_parts: list[Part] = []  # images, footnotes and nested tables, which follow their block

    def read_blocks(self, blocks: Sequence[anydoc.Block]) -> Iterator[Part]:
        """Yield the parts of the top-level blocks, with the latest heading as their section."""
        location: Location = {}
        for block in blocks:
            paragraphs = list(self._iterate_paragraphs([block]))
            if block.kind == "heading" and paragraphs[0].strip():
                location = {"section": paragraphs[0].strip()}

            for paragraph in paragraphs:
                yield Part(PartType.TEXT, paragraph, location)
            for part in self._deferred_parts:
                yield part._replace(location=location)
            self._deferred_parts.clear()

    def read_unreferenced_images(self) -> Iterator[Part]:
        """Yield the images that `read_blocks` didn't reach."""
        for asset_id in sorted(self._unreferenced_asset_ids):
            yield from self._read_image(asset_id)

    def _iterate_paragraphs(self, blocks: Sequence[anydoc.Block], *, is_in_cell: bool = False) -> Iterator[str]:
        for block in blocks:
            if block.table:
                rows = [self._read_row(slots) for slots in block.table.grid]
                if is_in_cell and has_empty_cells(rows):  # its columns would mix with those of the outer table
                    self._defer_paragraphs(format_table(rows))
                else:
                    yield from format_table(rows)
            elif block.list:
                for list_item in block.list.items:
                    yield from self._iterate_paragraphs(list_item.blocks, is_in_cell=is_in_cell)
            elif block.blocks:
                yield from self._iterate_paragraphs(block.blocks, is_in_cell=is_in_cell)
            else:
                yield block.text or self._read_inline_text(block.content or [])

    def _read_row(self, slots: Sequence[anydoc.CellSlot]) -> Row:
        """Return the non-empty cells. A slot that a merged cell covers has no `cell`."""
        row = {}
        for column, slot in enumerate(slots):
            if not slot.cell:
                continue
            text = " ".join(self._iterate_paragraphs(slot.cell.blocks, is_in_cell=True)).strip()
            if text:
                row[column] = text
        return row

    def _read_inline_text(self, inlines: Sequence[anydoc.Inline]) -> str:
        """Return the text of `inlines`, and defer each image and footnote at its first reference."""
        fragments = []
        for inline in inlines:
            if inline.source and inline.source.asset_id in self._unreferenced_asset_ids:
                self._unreferenced_asset_ids.remove(inline.source.asset_id)
                self._deferred_parts += self._read_image(inline.source.asset_id)
            elif inline.note_id in self._pending_footnotes:
                footnote_blocks = self._pending_footnotes.pop(inline.note_id)
                self._defer_paragraphs(list(self._iterate_paragraphs(footnote_blocks)))

            if inline.kind == "line_break":
                fragments.append("\n")
            else:
                fragments.append(inline.text or self._read_inline_text(inline.content or []))
        return "".join(fragments)

    def _defer_paragraphs(self, paragraphs: list[str]) -> None:
        self._deferred_parts += [Part(PartType.TEXT, paragraph, {}) for paragraph in paragraphs]

    def _read_image(self, asset_id: int) -> list[Part]:
        """Return the asset as one part, or no part if it is not an image."""
        asset = self._assets[asset_id]
        if not asset.media_type.startswith("image/"):
            return []
        return [Part(PartType.IMAGE, asset.data, {})]
