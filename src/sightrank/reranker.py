"""The Python API."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from sightrank._util import limits
from sightrank._util.disk import StrPath
from sightrank._util.memory import trim_heap
from sightrank._util.parallel import map_concurrently
from sightrank._util.scheduling import run_in_thread
from sightrank.components import Components
from sightrank.config import Detail, DTypeName, ReadoutName, RerankerConfig
from sightrank.documents.access import FileFilter, Paths
from sightrank.documents.inputs import (
    Candidate,
    Handle,
    Input,
    RerankCandidate,
    validate_candidate_list,
    wrap_candidates,
)
from sightrank.documents.patterns import Patterns
from sightrank.encoders.selection import EncoderChoice
from sightrank.errors import SightrankError
from sightrank.evaluation.dataset import Dataset
from sightrank.ranking.batch import RankingRequest
from sightrank.readouts.registry import CheckReport
from sightrank.request import (
    OnError,
    RerankRequest,
    annotate_errors,
    check_count,
    check_depth,
    check_first_stage_scores,
    check_on_error,
    parse_request,
)
from sightrank.result import RerankResult
from sightrank.scoring.effort import EffortName
from sightrank.scoring.fusion import FirstStageScores
from sightrank.search import forgetting
from sightrank.search.corpus import DirectoryCorpus
from sightrank.search.preparation import IndexReport, index_corpus
from sightrank.search.service import DEFAULT_DEPTH, SearchRequest
from sightrank.storage.budget import DEFAULT_DISK_GB
from sightrank.vlm.base import ModelInfo


class Reranker:
    """Ranks images, PDF pages and text for a query. Threads may share one.

    Args:
        model: A hub name or a directory. The default is `DEFAULT_MODEL`, or the only model of `server`.
        effort: The default of `rank` and `search`. "low" never loads the VLM, "medium" runs it where it can change
            the top, and "high" shows it the image of every candidate that `top_k` leaves in contention.
        readout: How the model's next-token probabilities become scores.
        server: The URL of your model server, which is first contacted at the first use.
        adapter: A directory from `sightrank tune`, or "none". The default is the model's own, if it has one.
        encoders: The small models beside the VLM: "auto", "none", or a dict with a hub name, a directory or None for
            any of the roles "text", "picture" and "cross".
        device: Such as "cpu", "cuda:1" or "mps". The default is the fastest available.
        dtype: The precision of the local models.
        threads: The CPU threads of all engines. The default respects CPU affinity, cgroups and `OMP_NUM_THREADS`.
        detail: The longest side of an image as the model sees it, in pixels.
        cache_dir: A directory for the index and the cache. Without it, both stay in memory.
        calibration: A file from `sightrank eval --fit`.
        vlm_depth: The maximum number of candidates in a list that the VLM sees. The prefilter selects them.
        passes: For "choice", the maximum number of forward passes for one list.
        none_option: For "choice", whether "none of these" is an option too.
        memory_gb: The cache's budget in memory: by default 1, or 0.4 with a `cache_dir`.
        disk_gb: The cache's budget in `cache_dir`.
        concurrency: The maximum number of simultaneous requests to `server`.
        timeout: The timeout of each of those requests, in seconds.

    Attributes:
        components: The internal objects, for the command line, the servers and the benchmarks. They are no stable API.

    Raises:
        InputError: An option is invalid, or conflicts with another.
        ModelError: A local model can't be loaded.
    """

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        effort: EffortName = "medium",
        readout: ReadoutName = "auto",
        server: str | None = None,
        adapter: StrPath | None = None,
        encoders: EncoderChoice = "auto",
        device: str | None = None,
        dtype: DTypeName = "auto",
        threads: int | None = None,
        detail: Detail = "auto",
        cache_dir: StrPath | None = None,
        calibration: StrPath | None = None,
        vlm_depth: int | None = None,
        passes: int | None = None,
        none_option: bool = False,
        memory_gb: float | None = None,
        disk_gb: float = DEFAULT_DISK_GB,
        concurrency: int = 8,
        timeout: float = 300,
    ) -> None:
        config = RerankerConfig(
            model=model,
            readout=readout,
            server=server,
            adapter=adapter,
            encoders=encoders,
            device=device,
            dtype=dtype,
            detail=detail,
            cache_dir=cache_dir,
            calibration=calibration,
            vlm_depth=vlm_depth,
            passes=passes,
            none_option=none_option,
            memory_gb=memory_gb,
            disk_gb=disk_gb,
            concurrency=concurrency,
            timeout=timeout,
            effort=effort,
            threads=threads,
        )
        self.components = Components(config)
        self.components.load_named_model()

    @property
    def is_local(self) -> bool:
        """Whether the VLM runs in this process."""
        return self.components.config.server is None

    @property
    def model_info(self) -> ModelInfo:
        """The model's name, revision, family, device and dtype."""
        return self.components.ranker.model_info

    def rank(
        self,
        query: Input | Handle,
        candidates: Iterable[Candidate],
        *,
        instruction: str | None = None,
        depth: int | None = None,
        first_stage_scores: Sequence[float] | None = None,
        on_error: OnError = "raise",
        top_k: int | None = None,
        effort: EffortName | None = None,
    ) -> RerankResult:
        """Order candidates for a query.

        Args:
            query: A str (text), a `Path`, PIL image or bytes (an image), a `MultimodalInput`, or a `Handle`.
            candidates: Any of the same, each alone or in a `RerankCandidate`, which gives it an id and metadata.
            instruction: What makes a candidate relevant.
            depth: How many to rank, from the first. The others keep their positions, unopened and unscored.
            first_stage_scores: One for each candidate, on any scale with higher as better. They are fused in.
            on_error: With "keep_first_stage", a `SightrankError` keeps the input order and sets `failure_type`.
            top_k: How many hits the caller needs. Candidates that can't reach them go unscored, which is much faster.
            effort: It replaces the constructor's for this call.

        Returns:
            A hit for each candidate, best first.

        Raises:
            InputError: An argument is invalid, or an input can't be read.
            ModelError: A model failed, or this reranker is closed.
            UnreadableError: The model doesn't give the log-probabilities that the readout needs.
            ServerError: The server is unreachable, or its reply is malformed.
        """
        self.components.check_open()
        candidate_list = wrap_candidates(candidates)
        check_on_error(on_error)
        check_depth(depth, len(candidate_list))
        check_count("top_k", top_k)
        resolved_effort = self.components.resolve_effort(effort)
        first_stage = None
        if first_stage_scores is not None:
            check_first_stage_scores(first_stage_scores, len(candidate_list), depth)
            first_stage = FirstStageScores(list(first_stage_scores))

        request = RankingRequest(query, candidate_list, instruction, depth, first_stage, top_k)
        try:
            return self.components.get_ranker(resolved_effort).rank(request)
        except SightrankError as error:
            if on_error == "raise":
                raise
            return RerankResult.from_failure(candidate_list, self.components.readout_name, error)

    def rank_many(
        self, requests: Iterable[RerankRequest | Mapping[str, Any] | tuple[Input, Iterable[Candidate]]]
    ) -> Iterator[RerankResult]:
        """Rank several lists. With a server, `concurrency` of them run at once.

        Args:
            requests: Each is a `RerankRequest`, a (query, candidates) pair, or `rank`'s arguments by name.

        Returns:
            A lazy iterator over the results, in the order of `requests`.

        Raises:
            SightrankError: As for `rank`, during iteration. The message names the request's index.
        """

        def rank_request(indexed_request: tuple[int, object]) -> RerankResult:
            index, request = indexed_request
            with annotate_errors(index):
                return self.rank(**vars(parse_request(request)))

        thread_count = 1 if self.is_local else self.components.config.concurrency
        return map_concurrently(rank_request, enumerate(requests), thread_count)

    def prepare(self, candidates: Iterable[Candidate], *, defer: bool = False) -> list[Handle]:
        """Compute and cache everything about the candidates that doesn't depend on the query.

        Args:
            candidates: As for `rank`.
            defer: Whether to return at once, and leave OCR and the models' work to each handle's first use.

        Returns:
            A handle for each candidate, with its id and metadata.

        Raises:
            InputError: A candidate can't be read.
            LimitError: The cache can't hold all the candidates.
        """
        inputs = validate_candidate_list(candidates)
        ranker = self.components.ranker
        candidate_list = wrap_candidates(inputs)
        limits.check_limit("The list", len(candidate_list), limits.MAX_DEPTH, "candidates")
        contents = ranker.preprocessor.load_candidates(candidate_list, defer_ocr=defer)
        keys = ranker.create_handles(contents, defer=defer)

        handles = []
        for key, value, candidate in zip(keys, inputs, candidate_list, strict=True):
            handles.append(Handle(key, _get_explicit_identifier(value), candidate.metadata))
        return handles

    def search(
        self,
        query: Input,
        paths: Paths,
        *,
        depth: int = DEFAULT_DEPTH,
        instruction: str | None = None,
        top_k: int | None = None,
        include: Patterns = (),
        exclude: Patterns = (),
        use_gitignore: bool = True,
        effort: EffortName | None = None,
        wait: bool = True,
    ) -> RerankResult:
        """Find the best pages, images and passages in files and directories.

        Args:
            query: As for `rank`.
            paths: A file or directory, or several. New and changed files in them are read first.
            depth: How many candidates the retriever passes to the ranker.
            instruction: What makes a candidate relevant.
            top_k: As for `rank`.
            include: Patterns as in .gitignore, relative to each directory, or paths. Only matching files are searched.
            exclude: The same. Matching files are neither searched nor read, and are removed from the index.
            use_gitignore: Whether files that git ignores are treated as excluded.
            effort: As for `rank`.
            wait: Whether to finish indexing before answering. Otherwise only the best matches by terms and a bounded
                share of the rest get their embeddings and OCR, and the result's `coverage` counts what is pending.

        Returns:
            The hits, best first. Each one's `metadata` has its file and its location there.

        Raises:
            SightrankError: As for `rank`. A path that doesn't exist is an `InputError`; an unreadable file is skipped.
        """
        request = SearchRequest(
            query=query,
            corpus=DirectoryCorpus(self.components.index_manager, paths),
            file_filter=FileFilter(include, exclude, use_gitignore=use_gitignore),
            depth=depth,
            instruction=instruction,
            top_k=top_k,
            effort=self.components.resolve_effort(effort),
            wait=wait,
        )
        return self.components.search_service.search(request).result

    def index(
        self,
        paths: Paths,
        *,
        include: Patterns = (),
        exclude: Patterns = (),
        prepare: bool = True,
        use_gitignore: bool = True,
    ) -> IndexReport:
        """Do all of `search`'s work that doesn't depend on the query. An interrupted call resumes where it stopped.

        Args:
            paths: A file or directory, or several.
            include: As for `search`.
            exclude: As for `search`.
            prepare: Whether the VLM then encodes the images that it would see at the constructor's `effort`, as far
                as the cache holds them. At "low" there are none.
            use_gitignore: As for `search`.

        Returns:
            The numbers of files and candidates, and notes on what was skipped.

        Raises:
            InputError: A path doesn't exist.
            StorageError: The index or the cache can't be written.
        """
        corpus = DirectoryCorpus(self.components.index_manager, paths, is_strict=True)
        file_filter = FileFilter(include, exclude, use_gitignore=use_gitignore)
        return index_corpus(corpus, file_filter, self.components.ranker, prepares_vlm=prepare)

    def forget(self, paths: Paths) -> int:
        """Remove everything that is stored about some files. Warn if a running server will index them again.

        Args:
            paths: A file or directory, or several. They need no longer exist.

        Returns:
            The number of those files that were in the index.

        Raises:
            StorageError: The index can't be written.
        """
        self.components.check_open()
        report = forgetting.forget_files(self.components.store, paths)
        for diagnostic in report.diagnostics:
            warnings.warn(diagnostic.message, stacklevel=2)
        return report.file_count

    async def arank(self, query: Input | Handle, candidates: Iterable[Candidate], **options: Any) -> RerankResult:
        """Run `rank` without blocking the event loop. After a cancellation, the work stops at its next step."""
        return await run_in_thread(partial(self.rank, query, candidates, **options))

    async def asearch(self, query: Input, paths: Paths, **options: Any) -> RerankResult:
        """Run `search` without blocking the event loop. After a cancellation, the work stops at its next step."""
        return await run_in_thread(partial(self.search, query, paths, **options))

    def evaluate(self, dataset: StrPath | Dataset, out: StrPath, **options: Any) -> dict[str, Any]:
        """Measure whether reranking beats a labelled set's first stage.

        Args:
            dataset: A set's directory, a CSV of questions, or a benchmark task's name.
            out: The directory for the report. An interrupted run resumes from it.
            **options: `depth`, `top_k`, `fusion`, `shuffle`, `metric`, `instruction`, `fit` and `effort`, as in
                `sightrank eval`.

        Returns:
            The fields of report.json, and "notes".

        Raises:
            InputError: The set or an option is invalid.
            StorageError: `out` can't be written.
        """
        # Imported on demand, since these load SciPy and the report's templates.
        from sightrank.evaluation.evaluate import Evaluation, EvaluationConfig
        from sightrank.evaluation.sources import open_dataset

        if isinstance(dataset, str | os.PathLike):
            dataset = open_dataset(os.fspath(dataset))
        ranker = self.components.get_ranker(self.components.resolve_effort(options.pop("effort", None)))
        evaluation = Evaluation(dataset, ranker, Path(out), EvaluationConfig(**options))
        return evaluation.write_report() | {"notes": evaluation.notes}

    def fetch(self) -> None:
        """Download, compile and load every model that `effort` may need now, instead of at its first use.

        Raises:
            ModelError: A model can't be downloaded or loaded.
        """
        self.components.load_models()

    def check(self) -> CheckReport:
        """Test each readout on four drawings. For a local model, also compare the fast path with plain transformers.

        Returns:
            Which readouts work, which one "auto" selects, and the comparison.
        """
        return self.components.check_model()

    def close(self) -> None:
        """Release the models, the cache in memory and any connections. The content of `cache_dir` stays."""
        self.components.close()
        trim_heap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def _get_explicit_identifier(candidate: Candidate) -> str | None:
    """Return the id that the caller gave, or None if the candidate is identified by its index."""
    return candidate.identifier if isinstance(candidate, RerankCandidate | Handle) else None
