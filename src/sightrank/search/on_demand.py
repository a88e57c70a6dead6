"""Completes the units that one search needs before their turn, and keeps that work in the index."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.encoders.models import Encoders
from sightrank.errors import StorageError
from sightrank.search.indexer import Indexer, Listing
from sightrank.search.scope import RetrievedCandidate
from sightrank.storage.database import DamagedIndexError
from sightrank.storage.pending import PendingUnits
from sightrank.storage.store import Store

ON_DEMAND_COUNT = 32  # of the best lexical matches; benchmarks/search_weights.py measures the recall at each count


class OnDemandIndexer:
    """The on-demand work of one search on `listing`.

    Attributes:
        pending: The units of `listing` that wait for a stage, as of the last method call.
    """

    def __init__(self, listing: Listing, encoders: Encoders, store: Store) -> None:
        self._completer = Indexer(listing.index, encoders, store).create_completer(listing)
        self._storage_diagnostics: list[Diagnostic] = []
        self.pending: PendingUnits = self._completer.find_pending_units()

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """What couldn't be read or stored."""
        completer = self._completer
        return completer.transient_diagnostics + completer.omission_diagnostics + self._storage_diagnostics

    def embed_matches(self, matches: Sequence[RetrievedCandidate], ranked_count: int) -> bool:
        """Embed the best of `matches`, which are in lexical order, and return whether the index could store that.

        A textless unit needs OCR first, which costs several embeddings, so it must be among the best `ranked_count`.
        """
        textless_ids = np.intersect1d(_collect_unit_ids(matches[:ranked_count]), self.pending.textless_ids)
        text_ids = np.intersect1d(_collect_unit_ids(select_best_matches(matches, ranked_count)), self.pending.text_ids)
        text_ids = np.setdiff1d(text_ids, self.pending.textless_ids)

        def embed_units() -> None:
            self._completer.complete_units(textless_ids.tolist())
            self._completer.embed_units(text_ids.tolist())

        return self._update_index(embed_units)

    def complete_ocr(self, candidates: Sequence[RetrievedCandidate]) -> set[int]:
        """Run the pending OCR of `candidates`, and return the ids of the units whose rows may have changed."""
        unit_ids: list[int] = np.intersect1d([item.unit_id for item in candidates], self.pending.ocr_ids).tolist()
        if unit_ids:
            self._update_index(partial(self._completer.complete_units, unit_ids))
        return set(unit_ids)

    def _update_index(self, operation: Callable[[], None]) -> bool:
        """Call `operation`. If the disk fails, record that and return False, since the search can do without it."""
        is_stored = True
        try:
            operation()
        except DamagedIndexError:
            raise
        except StorageError as error:
            message = f"{error} This search's embeddings and OCR are not in the index."
            self._storage_diagnostics = [Diagnostic(DiagnosticCode.STORAGE_FAILURE, message)]
            is_stored = False
        self.pending = self._completer.find_pending_units()
        return is_stored


def select_best_matches(matches: Sequence[RetrievedCandidate], ranked_count: int) -> list[RetrievedCandidate]:
    """Return those of `matches`, which are in lexical order, that are compared by their embeddings."""
    return list(matches[: max(ON_DEMAND_COUNT, ranked_count)])


def _collect_unit_ids(candidates: Sequence[RetrievedCandidate]) -> np.ndarray:
    unit_ids = [occurrence.unit_id for item in candidates for occurrence in (item, *item.duplicates)]
    return np.array(unit_ids, np.int64)
