"""The result of a ranking."""

import html
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sightrank.diagnostics import Diagnostic, DiagnosticCode, render_notes
from sightrank.documents.extracted_text import Box
from sightrank.documents.inputs import RerankCandidate
from sightrank.errors import InputError, ModelError, SightrankError
from sightrank.scoring.features import FeatureVector
from sightrank.scoring.usage import ModelUsage

RELEVANCE_THRESHOLD = 0.05  # from this relevance, a hit is likely to match
_MAX_DISPLAYED_HITS = 20


@dataclass(frozen=True)
class Hit:
    """One ranked candidate.

    Attributes:
        id: The candidate's id, which by default is its index as a string.
        index: Its index in the input.
        score: What the order is sorted by. None beyond the depth, and where `top_k` made scoring unnecessary.
        relevance: The probability of a match, for thresholds. It depends on the query and this candidate alone.
        metadata: The candidate's own metadata. From `search`, its file and its location in that file.
        snippet: The few sentences that best answer the query.
        regions: From `search`, the snippet's boxes on the page.
    """

    id: str
    index: int
    score: float | None = None
    relevance: float | None = None
    metadata: Mapping[str, Any] | None = None
    snippet: str = ""
    regions: Sequence[Box] = ()


@dataclass(frozen=True)
class Coverage:
    """The work that the index of a search's files still lacks. A page, image or passage may count in several fields.

    Attributes:
        unread_file_count: The files that can't be searched yet.
        pending_ocr_count: The pages and images that are searched only by their text layer and their file's name.
        pending_text_embedding_count: The pages and passages that are searched by their words, but not by meaning.
        pending_image_embedding_count: The images that aren't searched by what they show.
    """

    unread_file_count: int = 0
    pending_ocr_count: int = 0
    pending_text_embedding_count: int = 0
    pending_image_embedding_count: int = 0

    @property
    def is_complete(self) -> bool:
        """Whether nothing is pending."""
        return self == Coverage()

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as `--json` prints them."""
        return {
            "is_complete": self.is_complete,
            "unread_file_count": self.unread_file_count,
            "pending_ocr_count": self.pending_ocr_count,
            "pending_text_embedding_count": self.pending_text_embedding_count,
            "pending_image_embedding_count": self.pending_image_embedding_count,
        }


@dataclass(frozen=True, repr=False)
class RerankResult:
    """A sequence of hits, best first.

    Attributes:
        hits: The hits.
        readout: The name of the readout that scored them.
        probabilities: For `choice`, those of the candidates within the depth, in input order.
        label_mass: For `choice`, the labels' share of the next-token probability.
        none_probability: With `none_option`, the probability of "none of these".
        forward_passes: The number of prompts that the VLM was given.
        prompt_tokens: Their total length.
        usage: The models that scored, with their input tokens.
        timings: Seconds for each stage that ran.
        diagnostics: What was truncated, resized, skipped or evicted. `notes` has their messages.
        failure_type: With `on_error="keep_first_stage"`, the name of the error's type.
        images: For the paper's readouts, each image's digest and sizes.
        label_ids: For a single `choice` pass, the labels' token ids.
        label_logits: For a single `choice` pass, the labels' logits.
        candidates: From `search`, the candidates that the hits' indices refer to.
        coverage: From `search`, what the index doesn't cover yet.
        features: In input order, what a calibration is fitted on. Empty from another sightrank server.
        unfused_scores: In input order, the scores within the depth before the first stage was fused in.
    """

    hits: list[Hit]
    readout: str
    probabilities: list[float] | None = None
    label_mass: float | None = None
    none_probability: float | None = None
    forward_passes: int = 0
    prompt_tokens: int = 0
    usage: list[ModelUsage] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict, compare=False)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    failure_type: str | None = None
    images: list[dict[str, Any]] = field(default_factory=list)
    label_ids: list[int] = field(default_factory=list)
    label_logits: list[float] = field(default_factory=list)
    candidates: list[RerankCandidate] = field(default_factory=list)
    features: list[FeatureVector | None] = field(default_factory=list)
    unfused_scores: list[float | None] = field(default_factory=list)
    coverage: Coverage | None = None

    @classmethod
    def from_failure(cls, candidates: Sequence[RerankCandidate], readout: str, error: SightrankError) -> RerankResult:
        """Build a result that keeps the input order, and reports `error`."""
        cause = error.__cause__ if isinstance(error, ModelError) and error.__cause__ else error
        diagnostic = Diagnostic(DiagnosticCode.RANKING_FAILURE, f"The first stage's order was kept. {error}")
        hits = build_unscored_hits(candidates)
        return cls(hits, readout, failure_type=type(cause).__name__, diagnostics=[diagnostic])

    @property
    def ranked_ids(self) -> list[str]:
        """The candidates' ids, best first."""
        return [hit.id for hit in self.hits]

    @property
    def ranked_indices(self) -> list[int]:
        """The candidates' input indices, best first."""
        return [hit.index for hit in self.hits]

    @property
    def scores(self) -> list[float | None]:
        """Each candidate's `Hit.score`, in input order."""
        return [hit.score for hit in self._sort_by_index()]

    @property
    def relevance(self) -> list[float | None]:
        """Each candidate's `Hit.relevance`, in input order."""
        return [hit.relevance for hit in self._sort_by_index()]

    @property
    def notes(self) -> list[str]:
        """The messages of `diagnostics`."""
        return render_notes(self.diagnostics)

    @property
    def total_tokens(self) -> int:
        """The input tokens of all models. `prompt_tokens` counts only the VLM's."""
        return sum(model.tokens for model in self.usage)

    @property
    def rejected(self) -> bool:
        """Whether "none of these" is more probable than every candidate."""
        return self.none_probability is not None and self.none_probability > max(self.probabilities or [0])

    @property
    def likely(self) -> bool | None:
        """Whether any hit is likely to match. None if that depends on a hit without relevance."""
        relevance_values = [hit.relevance for hit in self.hits if hit.relevance is not None]
        if any(relevance >= RELEVANCE_THRESHOLD for relevance in relevance_values):
            return True
        if not relevance_values or self._find_uncalibrated_hit():
            return None
        return False

    def top(self, k: int, min_relevance: float = 0) -> list[Hit]:
        """Select the best hits.

        Args:
            k: The maximum number of hits.
            min_relevance: The minimum `relevance` of each. It is ignored after a failure, which leaves none.

        Returns:
            Up to `k` hits, best first.

        Raises:
            InputError: `k` is negative, or `min_relevance` is set and a scored hit has no relevance.
        """
        if k < 0:
            raise InputError(f"k must be 0 or more, not {k}.")
        if min_relevance <= 0 or self.failure_type:
            return self.hits[:k]
        self._check_has_relevance()
        relevant_hits = [hit for hit in self.hits if (hit.relevance or 0) >= min_relevance]
        return relevant_hits[:k]

    def to_dict(self, top: int | None = None) -> dict[str, Any]:
        """Return the fields as `--json` prints them.

        Args:
            top: The maximum length of "hits". The other lists stay whole.
        """
        return {
            "ranked_ids": self.ranked_ids,
            "ranked_indices": self.ranked_indices,
            "scores": self.scores,
            "relevance": self.relevance,
            "probabilities": self.probabilities,
            "label_mass": self.label_mass,
            "none_probability": self.none_probability,
            "readout": self.readout,
            "forward_passes": self.forward_passes,
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.total_tokens,
            "failure_type": self.failure_type,
            "notes": self.notes,
            "images": self.images,
            "usage": [model.to_dict() for model in self.usage],
            "timings": dict(self.timings),
            "coverage": None if self.coverage is None else self.coverage.to_dict(),
            "hits": [asdict(hit) for hit in self.hits[:top]],
        }

    def format_rows(self, max_count: int | None = None) -> list[tuple[str, ...]]:
        """Return a table's header, then a row of strings for each of the best `max_count` hits."""
        rows: list[tuple[str, ...]] = [("rank", "score", "relevance", "id")]
        for rank, hit in enumerate(self.hits[:max_count], start=1):
            rows.append((str(rank), _format_score(hit.score), _format_score(hit.relevance), escape_controls(hit.id)))
        return rows

    def __iter__(self) -> Iterator[Hit]:
        return iter(self.hits)

    def __len__(self) -> int:
        return len(self.hits)

    def __getitem__(self, rank: int) -> Hit:
        return self.hits[rank]

    def __repr__(self) -> str:
        lines = ["{:>4}  {:>5}  {:>9}  {}".format(*row) for row in self.format_rows(_MAX_DISPLAYED_HITS)]
        return "\n".join(lines + self._format_footer())

    def _repr_html_(self) -> str:
        header, *rows = self.format_rows(_MAX_DISPLAYED_HITS)
        table_rows = [_format_html_row(header, "th"), *(_format_html_row(row, "td") for row in rows)]
        paragraphs = [f"<p>{html.escape(line)}</p>" for line in self._format_footer()]
        return f"<table>{''.join(table_rows)}</table>{''.join(paragraphs)}"

    def _format_footer(self) -> list[str]:
        lines = [escape_controls(note) for note in self.notes]
        if len(self) > _MAX_DISPLAYED_HITS:
            lines.insert(0, f"… and {len(self) - _MAX_DISPLAYED_HITS} more")
        return lines

    def _sort_by_index(self) -> list[Hit]:
        return sorted(self.hits, key=lambda hit: hit.index)

    def _find_uncalibrated_hit(self) -> Hit | None:
        """Return the first hit that has a score but no relevance."""
        return next((hit for hit in self.hits if hit.score is not None and hit.relevance is None), None)

    def _check_has_relevance(self) -> None:
        if self.hits and all(hit.relevance is None for hit in self.hits):
            raise InputError(
                f"min_relevance needs relevance, which this ranking lacks because it used the {self.readout} readout, "
                "which has none on these models."
            )
        uncalibrated_hit = self._find_uncalibrated_hit()
        if uncalibrated_hit:
            raise InputError(
                f"min_relevance needs relevance, which candidate {uncalibrated_hit.id} lacks because the weights "
                "for its pair type weren't fitted on these models. Fit them with `sightrank eval --fit`."
            )


def build_unscored_hits(candidates: Sequence[RerankCandidate], start: int = 0) -> list[Hit]:
    """Return a hit without a score for each candidate from index `start` on, in input order."""
    return [
        Hit(candidate.identifier, index, metadata=candidate.metadata)
        for index, candidate in enumerate(candidates[start:], start)
    ]


def escape_controls(value: object) -> str:
    """Return `str(value)` with its unprintable characters escaped, so that it can't control a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))


def _format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"


def _format_html_row(cells: Sequence[str], tag: str) -> str:
    html_cells = [f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells]
    return f"<tr>{''.join(html_cells)}</tr>"
