"""Measures what the index doesn't cover yet, and describes it."""

from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.result import Coverage
from sightrank.search.indexer import Listing
from sightrank.storage.pending import PendingQueue, PendingUnits


def find_pending_units(listing: Listing) -> PendingUnits:
    """Return the units of the files in `listing` that wait for a later stage."""
    return PendingQueue(listing.index).find_units(file.document_id for file in listing.files)


def build_coverage(listing: Listing, pending: PendingUnits) -> Coverage:
    return Coverage(listing.pending_file_count, len(pending.ocr_ids), len(pending.text_ids), len(pending.image_ids))


def describe_pending_units(coverage: Coverage) -> list[Diagnostic]:
    """Return a diagnostic with the counts of pending units, if there are any. A listing reports its unread files."""
    counts_by_stage = {
        "OCR": coverage.pending_ocr_count,
        "text embeddings": coverage.pending_text_embedding_count,
        "image embeddings": coverage.pending_image_embedding_count,
    }
    parts = [f"{count:,} for {stage}" for stage, count in counts_by_stage.items() if count]
    if not parts:
        return []
    message = (
        f"Indexing is incomplete. Some pages, images or passages are still waiting: {', '.join(parts)}. "
        "So far, only their stored text and their files' names find them."
    )
    return [Diagnostic(DiagnosticCode.INCOMPLETE_INDEX, message)]
