"""One evaluation, in stages: validate, retrieve, rerank, compare, write."""

import json
import os
import random
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sightrank._util.disk import StrPath, translate_write_errors, write_atomically
from sightrank.diagnostics import render_notes
from sightrank.errors import InputError
from sightrank.evaluation import metrics, report
from sightrank.evaluation.dataset import Dataset, Orders, Run
from sightrank.evaluation.evidence import describe_ranker_model
from sightrank.evaluation.first_stage import FirstStageResult, run_first_stage
from sightrank.evaluation.html_report import render_report_page
from sightrank.evaluation.journal import Journal, JournalEntry
from sightrank.evaluation.reranking import JournaledRanker, Reranking
from sightrank.evaluation.trec import format_run
from sightrank.ranking.base import Ranker
from sightrank.ranking.cascade import CascadeRanker
from sightrank.request import check_count, check_depth
from sightrank.scoring.calibration import load_calibration
from sightrank.scoring.effort import Effort
from sightrank.scoring.fitting import FOLD_COUNT, LabelledList, cross_fit, fit_calibration

_MIN_QUERIES_TO_FIT = 10


@dataclass(frozen=True)
class EvaluationConfig:
    """The options of `sightrank eval`.

    Attributes:
        depth: How many of the first stage's candidates are reranked. None reranks all.
        fusion: Whether the first stage's scores are fused in.
        shuffle: Whether to also rerank each list in a random order.
        metric: The metric that decides the verdict. None takes the set's.
        instruction: It replaces the set's instructions.
        fit: The path that a fitted calibration is written to.
        top_k: As in `Reranker.rank`.
    """

    depth: int | None = 16
    fusion: bool = True
    shuffle: bool = False
    metric: str | None = None
    instruction: str | None = None
    fit: StrPath | None = None
    top_k: int | None = None


class Evaluation:
    """A comparison of a ranker with the first stage on one labelled set.

    The constructor only validates. Each later stage runs once, when its result is first needed.

    Args:
        dataset: The labelled set.
        ranker: The system under test.
        output_directory: It receives the journal and the report.
        config: The options.

    Raises:
        InputError: The set or an option is invalid.
    """

    def __init__(self, dataset: Dataset, ranker: Ranker, output_directory: Path, config: EvaluationConfig) -> None:
        self.dataset = dataset
        self.ranker = ranker
        self.output_directory = Path(os.path.expanduser(output_directory))
        self.config = _normalize_config(config)
        self.depth = _resolve_depth(self.config.depth, dataset)
        self.metric = self.config.metric or dataset.metric
        self._validate_inputs()

    @cached_property
    def first_stage(self) -> FirstStageResult:
        """The set's run, or the retriever's if it has none."""
        # Created before retrieval, so that an unwritable directory fails before the slow work.
        with translate_write_errors(self.output_directory):
            self.output_directory.mkdir(parents=True, exist_ok=True)
        return run_first_stage(self.dataset, self.ranker, self.depth)

    @cached_property
    def reranking(self) -> Reranking:
        """The ranker's results on the first `depth` candidates of each list."""
        heads = {query_id: scored_list[: self.depth] for query_id, scored_list in self.first_stage.run.items()}
        return self._rerank_lists(heads)

    def write_report(self) -> dict[str, Any]:
        """Run the remaining stages, and write reranked.run, report.json and report.html.

        Returns:
            The fields of report.json.

        Raises:
            StorageError: `output_directory` or the path in `config.fit` can't be written.
        """
        report_fields = self._build_report()
        dataset = replace(self.dataset, qrels=self.first_stage.qrels)
        texts_by_file_name = {
            "reranked.run": format_run(self.orders, dataset, "sightrank"),
            "report.json": json.dumps(report_fields, indent=2) + "\n",
            "report.html": render_report_page(report_fields, dataset, self.first_stage.orders, self.orders),
        }
        with translate_write_errors(self.output_directory):
            for file_name, text in texts_by_file_name.items():
                write_atomically(self.output_directory / file_name, text.encode(errors="replace"))
        return report_fields

    def build_labelled_lists(self) -> dict[str, LabelledList]:
        """Return, by query id, the features and labels that a calibration is fitted on."""
        return self.reranking.build_labelled_lists()

    @property
    def orders(self) -> Orders:
        """By query id, the candidate ids after reranking."""
        return self.reranking.orders

    @property
    def entries(self) -> dict[str, JournalEntry]:
        """The journal entry of each query."""
        return self.reranking.entries

    @property
    def notes(self) -> list[str]:
        """The warnings of all stages, for users."""
        diagnostics = self.dataset.diagnostics + self.first_stage.diagnostics + self.reranking.diagnostics
        return render_notes(diagnostics)

    def _validate_inputs(self) -> None:
        check_depth(self.depth, len(self.dataset.corpus))
        metrics.check_metric(self.metric, self.depth)
        self.dataset.validate_ids(self.depth)
        if self.config.fit:
            self._validate_fit_option(Path(self.config.fit))

    def _validate_fit_option(self, calibration_path: Path) -> None:
        if not isinstance(self.ranker, CascadeRanker):
            raise InputError("--fit needs the features, which another sightrank doesn't return. Run it on that server.")
        if self.config.top_k or self.ranker.vlm_depth:
            raise InputError("--fit needs every candidate's features. Leave out --top and --vlm-depth.")
        if calibration_path.exists():
            load_calibration(calibration_path)  # raises for any other file, which must not be overwritten
        query_count = len(self.dataset.judged_query_ids)
        if query_count < _MIN_QUERIES_TO_FIT:
            raise InputError(f"--fit needs at least {_MIN_QUERIES_TO_FIT} labelled queries, not {query_count}.")

    def _rerank_lists(self, heads: Run) -> Reranking:
        instructions = self.dataset.instructions
        if self.config.instruction:
            instructions = dict.fromkeys(heads, self.config.instruction)
        fusion_scale = self.first_stage.scale if self.config.fusion else None

        with translate_write_errors(self.output_directory):
            journaled_ranker = JournaledRanker(
                ranker=self.ranker,
                journal=Journal(self.output_directory, self._build_journal_settings()),
                queries=self.dataset.queries,
                corpus=self.dataset.corpus,
                instructions=instructions,
                top_k=self.config.top_k,
                fusion_scale=fusion_scale,
            )
            results = journaled_ranker.rank_lists(heads)
        return Reranking(self.first_stage, heads, results, fusion_scale)

    def _build_journal_settings(self) -> dict[str, object]:
        """Build what names the journal. An effort that does the same work as high shares its journal."""
        ranker = self.ranker
        settings = {"model": describe_ranker_model(ranker).to_dict(), **ranker.identity}
        equals_high_effort = ranker.effort is Effort.HIGH
        if isinstance(ranker, CascadeRanker) and ranker.effort is Effort.MEDIUM:
            equals_high_effort = ranker.effective_calibration == ranker.calibration.for_effort(Effort.HIGH)
        if not equals_high_effort:
            settings["effort"] = ranker.effort.value
        return settings

    def _build_report(self) -> dict[str, Any]:
        comparison = report.compare_with_first_stage(self.reranking, self.depth)
        return {
            "set": self.dataset.name,
            "queries": len(self.orders),
            "depth": self.depth,
            "top_k": self.config.top_k,
            "effort": self.ranker.effort.value,
            "fusion": self.config.fusion,
            "readout": self.ranker.readout_name,
            **comparison.summarize_metrics(self.metric),
            "ece": self.reranking.compute_calibration_error(),
            **report.summarize_costs(self.entries),
            **report.summarize_failures(self.entries),
            "shuffle": self._measure_order_sensitivity() if self.config.shuffle else None,
            "fit": self._fit_calibration(Path(self.config.fit)) if self.config.fit else None,
            "per_query": comparison.list_queries(self.metric, self.entries),
            "evidence": report.build_evidence(self.dataset, self.ranker, self.reranking),
        }

    def _measure_order_sensitivity(self) -> dict[str, Any]:
        """Rerank each list in a random order, seeded by its query id, and compare the results."""
        shuffled_heads = {
            query_id: random.Random(query_id).sample(head, len(head)) for query_id, head in self.reranking.heads.items()
        }
        return report.summarize_shuffle(self.reranking, self._rerank_lists(shuffled_heads), self.depth)

    def _fit_calibration(self, calibration_path: Path) -> dict[str, Any]:
        """Write the calibration that is fitted on all queries, and return cross-validated metrics."""
        assert isinstance(self.ranker, CascadeRanker)
        labelled_lists = self.build_labelled_lists()
        prior = self.ranker.effective_calibration
        model_name = describe_ranker_model(self.ranker).name

        for labelled_list in labelled_lists.values():
            if not all(prior.get_weights(features).full for features in labelled_list.features):
                raise InputError('--fit at effort="low" needs the picture encoder, because the set has images.')

        fitted_calibration = fit_calibration(list(labelled_lists.values()), prior, model_name)
        calibration = self.ranker.calibration.merge_fitted(fitted_calibration, self.ranker.effort)
        with translate_write_errors(calibration_path):
            calibration_path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(calibration_path, calibration.to_json().encode())

        held_out_calibrations = dict.fromkeys(self.orders, prior) | cross_fit(labelled_lists, prior, model_name)
        held_out_reranking = self.reranking.rescore_lists(held_out_calibrations)
        return {
            "folds": FOLD_COUNT,
            "cross_validated": report.compute_mean_metrics(held_out_reranking, self.depth),
            "ece": held_out_reranking.compute_calibration_error(),
        }


def _normalize_config(config: EvaluationConfig) -> EvaluationConfig:
    """Check the counts, expand `~`, and convert NumPy's scalars, which report.json can't hold, to Python's."""
    check_count("depth", config.depth)
    check_count("top_k", config.top_k)
    return replace(
        config,
        depth=None if config.depth is None else int(config.depth),
        top_k=None if config.top_k is None else int(config.top_k),
        fusion=bool(config.fusion),
        fit=os.path.expanduser(config.fit) if config.fit else None,
    )


def _resolve_depth(depth: int | None, dataset: Dataset) -> int:
    """Return `depth`, or for None the length of the longest list that the first stage can return."""
    if depth is not None:
        return depth
    if dataset.run:
        list_lengths = [len(dataset.run.get(query_id, ())) for query_id in dataset.judged_query_ids]
    elif dataset.pools:
        list_lengths = [len(pool) for pool in dataset.pools.values()]
    else:
        list_lengths = [len(dataset.corpus)]
    return max([1, *list_lengths])
