"""A search from top to bottom: list the files, retrieve, prefilter, rank, highlight."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from sightrank._util import limits
from sightrank._util.threads import get_thread_count
from sightrank._util.timing import Stage, StageTimer
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.access import FileFilter
from sightrank.documents.formats import is_visual
from sightrank.documents.inputs import Content, Input, parse_content
from sightrank.documents.scanning import DiscoveredFile
from sightrank.ranking.base import Ranker
from sightrank.ranking.batch import RankingRequest
from sightrank.request import check_count, check_depth
from sightrank.result import RELEVANCE_THRESHOLD, RerankResult, build_unscored_hits
from sightrank.scoring.effort import Effort
from sightrank.scoring.fusion import FirstStageScores, ScoreScale
from sightrank.search.corpus import Corpus, call_with_repair
from sightrank.search.coverage import build_coverage, describe_pending_units, find_pending_units
from sightrank.search.highlighting import highlight_hit
from sightrank.search.indexer import Listing
from sightrank.search.on_demand import OnDemandIndexer, select_best_matches
from sightrank.search.readability import call_on_readable
from sightrank.search.scope import FileScope, RetrievedCandidate
from sightrank.search.selection import CandidateSelector, Shortlist
from sightrank.search.workload import Workload
from sightrank.text import snippets
from sightrank.text.language import preload_language_identifier

DEFAULT_DEPTH = 16
NO_MATCH = Diagnostic(
    DiagnosticCode.NO_MATCH,
    f"Nothing is likely to match: no hit has a relevance of {RELEVANCE_THRESHOLD}. These are the nearest.",
)
_NO_FILES = Diagnostic(DiagnosticCode.NO_FILES, "There is no readable file to search.")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchRequest:
    """One search. `Reranker.search` describes the fields that it shares.

    Attributes:
        corpus: The files to search.
        file_filter: Narrows the corpus.
        is_quick: Whether to stop at the first order, which has no scores, and needs no new embedding or OCR.
        on_first_order: It is called with what `is_quick` would return, before the search continues.
        acquire_models: Returns a context manager that is held while the models run, such as a server's scheduler.
    """

    query: Input
    corpus: Corpus
    file_filter: FileFilter = field(default_factory=FileFilter)
    depth: int | None = DEFAULT_DEPTH
    instruction: str | None = None
    top_k: int | None = None
    effort: Effort | None = None
    wait: bool = True
    is_quick: bool = False
    on_first_order: Callable[[SearchResponse], None] | None = None
    acquire_models: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def candidate_count(self) -> int | None:
        """The number of candidates to rank, or None for all."""
        return None if self.depth is None else max(self.depth, self.top_k or 0)

    @property
    def workload(self) -> Workload:
        """The limit on the pending OCR and embeddings that are done before retrieval."""
        if self.wait:
            return Workload.ALL
        return Workload.NONE if self.is_quick else Workload.SHARE


@dataclass(frozen=True)
class UnitReference:
    """The page, image or passage of a hit, for an interface that can open it."""

    file: DiscoveredFile
    document_id: int
    unit_number: int
    has_image: bool


@dataclass(frozen=True)
class SearchResponse:
    """A search's result, and what the servers add to it.

    Attributes:
        result: The hits.
        units: Each hit's unit, by `Hit.index`.
        query_text: The normalized text of the query.
        pending_file_count: The number of files that aren't searchable yet.
    """

    result: RerankResult
    units: list[UnitReference]
    query_text: str
    pending_file_count: int


class SearchService:
    """The one implementation of search, for Python, HTTP and MCP. Threads may share one."""

    def __init__(self, ranker: Ranker, get_ranker: Callable[[Effort], Ranker]) -> None:
        self.selector = CandidateSelector(ranker)
        self._ranker = ranker
        self._get_ranker = get_ranker

    def search(self, request: SearchRequest) -> SearchResponse:
        """Find and rank the best units in `request.corpus`.

        Raises:
            InputError: The query, `depth` or `top_k` is invalid. No file has been read then.
        """
        check_depth(request.depth)
        check_count("top_k", request.top_k)
        request = replace(request, query=parse_content(request.query, "the query"))
        query = self._ranker.preprocessor.load_query(request.query)
        ranker = self._ranker if request.effort is None else self._get_ranker(request.effort)
        return call_with_repair(request.corpus, partial(self._run_search, request, query, ranker))

    def warm_up(self, listing: Listing) -> None:
        """Load the encoders and the embeddings of `listing`, so that the first search doesn't wait for them."""
        query = Content("a first query")
        scope = FileScope(listing.index, listing.files, query, self._ranker.store)
        unembedded_ids = find_pending_units(listing).unembedded_ids
        self.selector.prefilter(self.selector.retrieve(scope, query, min_count=1, excluded_ids=unembedded_ids))

    def _run_search(self, request: SearchRequest, query: Content, ranker: Ranker) -> SearchResponse:
        timer = StageTimer(logger)
        with ExitStack() as stack:
            with timer.measure(Stage.INDEX):
                listing = stack.enter_context(request.corpus.open_listing(request.file_filter, request.workload))
            stack.enter_context(request.acquire_models())
            return _Search(request, query, listing, ranker, self.selector, timer).run_stages()


class _Search:
    """The stages of one search, from its listing on."""

    def __init__(
        self,
        request: SearchRequest,
        query: Content,
        listing: Listing,
        ranker: Ranker,
        selector: CandidateSelector,
        timer: StageTimer,
    ) -> None:
        self._request = request
        self._query = query
        self._listing = listing
        self._ranker = ranker
        self._selector = selector
        self._timer = timer
        self._ranked_count = request.candidate_count or limits.MAX_DEPTH
        self._scope = FileScope(listing.index, listing.files, query, ranker.store)
        self._indexer = OnDemandIndexer(listing, ranker.encoders, ranker.store)

    def run_stages(self) -> SearchResponse:
        request = self._request
        if get_thread_count() > 1:  # among so many candidates, one usually needs it, and a core is idle until then
            preload_language_identifier()
        if not request.is_quick and any(is_visual(file.file.path) for file in self._listing.files):
            self._ranker.preload()
        lacks_embeddings = self._indexer.pending.unembedded_ids.size > 0
        shortlist = self._select_by_terms() if lacks_embeddings else self._select_by_embeddings()
        if request.is_quick:
            return self._build_first_order(shortlist)
        if request.on_first_order:
            request.on_first_order(self._build_first_order(shortlist))

        if lacks_embeddings:
            shortlist = self._embed_and_select(shortlist)
        result, shortlist = self._rank(self._complete_ocr(shortlist))
        with self._timer.measure(Stage.HIGHLIGHT):
            result = self._highlight(result, shortlist)
        return self._build_response(result, shortlist.candidates)

    def _select_by_terms(self) -> Shortlist:
        textless_ids = self._indexer.pending.textless_ids
        return self._retrieve(partial(self._selector.select_by_terms, textless_ids=textless_ids))

    def _select_by_embeddings(self) -> Shortlist:
        """Retrieve and prefilter. A unit without its embeddings is left out, since it has had its chance by terms."""
        unembedded_ids = self._indexer.pending.unembedded_ids
        return self._prefilter(self._retrieve(partial(self._selector.retrieve, excluded_ids=unembedded_ids)))

    def _embed_and_select(self, matches: Shortlist) -> Shortlist:
        with self._timer.measure(Stage.INDEX):
            is_stored = self._indexer.embed_matches(matches.candidates, self._ranked_count)
        if is_stored:
            return self._select_by_embeddings()
        # The prefilter computes the embeddings that the index couldn't store.
        return self._prefilter(replace(matches, candidates=select_best_matches(matches.candidates, self._ranked_count)))

    def _retrieve(self, retrieve: Callable[[FileScope, Content, int], Shortlist]) -> Shortlist:
        """Retrieve from the listed files. If a retrieved one is no longer servable, check them all and start again."""
        corpus = self._request.corpus
        listing = self._listing
        with self._timer.measure(Stage.RETRIEVE):
            shortlist = retrieve(self._scope, self._query, self._ranked_count)
            document_ids = self._scope.collect_document_ids(shortlist.candidates)
            retrieved_files = [file for file in listing.files if file.document_id in document_ids]
            if len(corpus.select_servable(retrieved_files)) == len(retrieved_files):
                return shortlist

            servable_files = corpus.select_servable(listing.files)
            self._scope = FileScope(listing.index, servable_files, self._query, self._ranker.store)
            return retrieve(self._scope, self._query, self._ranked_count)

    def _prefilter(self, shortlist: Shortlist) -> Shortlist:
        with self._timer.measure(Stage.PREFILTER):
            return self._selector.prefilter(shortlist)

    def _select_ranked(self, shortlist: Shortlist) -> Shortlist:
        candidates = shortlist.candidates[: self._request.candidate_count]
        check_depth(None, len(candidates))
        return replace(shortlist, candidates=candidates)

    def _complete_ocr(self, shortlist: Shortlist) -> Shortlist:
        """Return the candidates that the ranker gets, with their final text."""
        shortlist = self._select_ranked(shortlist)
        if not self._indexer.pending.ocr_ids.size:
            return shortlist
        with self._timer.measure(Stage.INDEX):
            changed_ids = self._indexer.complete_ocr(shortlist.candidates)
            return self._selector.reload_candidates(self._scope, shortlist, changed_ids)

    def _rank(self, shortlist: Shortlist) -> tuple[RerankResult, Shortlist]:
        """Rank `shortlist`. Also return it with only the readable candidates, which the hits' indices refer to."""

        def rank_candidates(candidates: list[RetrievedCandidate]) -> tuple[RerankResult, Shortlist]:
            readable_shortlist = replace(shortlist, candidates=candidates)
            ranking_request = _build_ranking_request(self._request, self._scope, readable_shortlist)
            result = self._ranker.rank(ranking_request)
            return replace(result, candidates=list(ranking_request.candidates)), readable_shortlist

        outcome, skipped = call_on_readable(rank_candidates, shortlist.candidates, lambda item: item.content)
        result, readable_shortlist = outcome
        self._timer.add_timings(result.timings)
        return replace(result, diagnostics=skipped + result.diagnostics), readable_shortlist

    def _highlight(self, result: RerankResult, shortlist: Shortlist) -> RerankResult:
        """Give the best `top_k` hits their regions."""
        hits = list(result.hits)
        for rank, hit in enumerate(result.hits[: self._request.top_k]):
            content = shortlist.candidates[hit.index].content
            hits[rank] = highlight_hit(hit, self._query, content, self._ranker.encoders.text, shortlist.embeddings)
        return replace(result, hits=hits)

    def _build_first_order(self, shortlist: Shortlist) -> SearchResponse:
        """Return the best of `shortlist` as unscored hits with lexical snippets."""
        candidates = self._select_ranked(shortlist).candidates
        rerank_candidates = [self._scope.to_rerank_candidate(candidate) for candidate in candidates]
        with self._timer.measure(Stage.HIGHLIGHT):
            hits = [
                replace(hit, snippet=snippets.select_snippet(self._query.text, candidate.content.all_text))
                for hit, candidate in zip(build_unscored_hits(rerank_candidates), candidates, strict=True)
            ]
        result = RerankResult(hits, self._ranker.readout_name, candidates=rerank_candidates)
        return self._build_response(result, candidates)

    def _build_response(self, result: RerankResult, candidates: list[RetrievedCandidate]) -> SearchResponse:
        listing = self._listing
        coverage = build_coverage(listing, self._indexer.pending)
        diagnostics = list(dict.fromkeys(listing.diagnostics + self._indexer.diagnostics))
        diagnostics += describe_pending_units(coverage)
        if not result.hits:
            diagnostics.append(_NO_FILES)
        diagnostics += result.diagnostics
        if result.likely is False:
            diagnostics.append(NO_MATCH)

        result = replace(result, diagnostics=diagnostics, timings=self._timer.timings, coverage=coverage)
        units = [_build_unit_reference(self._scope, candidate) for candidate in candidates]
        return SearchResponse(result, units, self._query.text, listing.pending_file_count)


def _build_ranking_request(request: SearchRequest, scope: FileScope, shortlist: Shortlist) -> RankingRequest:
    """Pass the retriever's priors, embeddings and features on to the ranker."""
    candidates = shortlist.candidates
    return RankingRequest(
        query=request.query,
        candidates=[scope.to_rerank_candidate(candidate) for candidate in candidates],
        instruction=request.instruction,
        first_stage=FirstStageScores([candidate.prior for candidate in candidates], ScoreScale.LOG_ODDS),
        top_k=request.top_k,
        embeddings=shortlist.embeddings,
        cached_features={index: candidate.features for index, candidate in enumerate(candidates) if candidate.features},
    )


def _build_unit_reference(scope: FileScope, candidate: RetrievedCandidate) -> UnitReference:
    return UnitReference(
        file=scope.get_file(candidate),
        document_id=scope.document_ids[candidate.document_index],
        unit_number=candidate.unit_number,
        has_image=bool(candidate.content.images),
    )
