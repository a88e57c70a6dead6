"""The paper's protocol, on a model that the caller has loaded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sightrank._util.digests import hash_values
from sightrank.documents.inputs import Candidate, Input, parse_content, wrap_candidates
from sightrank.errors import InputError, SightrankError
from sightrank.evaluation.evidence import build_evidence_record, to_public_name
from sightrank.ranking.batch import RankingRequest
from sightrank.ranking.cascade import CascadeRanker
from sightrank.readouts.paper import CHOICE_LABELS, DEFAULT_INSTRUCTION, ChoiceReadout
from sightrank.request import OnError, check_depth, check_on_error
from sightrank.result import RerankResult
from sightrank.vlm.base import ModelInfo

_MAX_CASES = 16
_MAX_DEPTH = len(CHOICE_LABELS)


class ForwardVLMReranker:
    """The choice readout in one pass, with the processor's own image settings, no correction and no fusion.

    Args:
        processor: A transformers processor.
        model: Its image-text-to-text model. It gets its training mode back after each call.
        device: Where inputs are put. The default is the model's device.
    """

    def __init__(self, processor: Any, model: Any, *, device: object = None) -> None:
        from sightrank.vlm.transformers_backend import TransformersBackend  # it imports torch

        info = ModelInfo(
            name=model.config.name_or_path,
            revision=None,
            family=model.config.model_type,
            device=str(device or model.device),
            dtype=str(model.dtype).removeprefix("torch."),
        )
        backend = TransformersBackend(processor, model, info, max_side=None)
        readout = ChoiceReadout(can_shrink_windows=False)
        self._ranker = CascadeRanker(backend, readout, readout.calibration, is_paper_protocol=True)

    def rank(
        self,
        query: Input,
        candidates: Iterable[Candidate],
        *,
        instruction: str | None = None,
        depth: int | None = _MAX_DEPTH,
        on_error: OnError = "raise",
    ) -> RerankResult:
        """Rerank the first candidates. The others keep their positions.

        Args:
            query: As for `Reranker.rank`.
            candidates: As for `Reranker.rank`. Blanks and duplicates reach the model too.
            instruction: What makes a candidate relevant. The default is the paper's.
            depth: How many to rerank, at most 16.
            on_error: As for `Reranker.rank`.

        Returns:
            A hit for each candidate, best first, with the labels' probabilities and logits.

        Raises:
            InputError: An argument is invalid, or the prompt exceeds the model's context.
            ModelError: The model failed.
            UnreadableError: A label is not one token.
        """
        if depth is None:
            depth = _MAX_DEPTH
        if isinstance(depth, int) and depth > _MAX_DEPTH:
            raise InputError(f'The paper\'s depth is at most 16, not {depth}. Reranker(readout="choice") goes deeper.')
        candidate_list = wrap_candidates(candidates)
        check_on_error(on_error)
        check_depth(depth, len(candidate_list))
        try:
            return self._ranker.rank(RankingRequest(query, candidate_list, instruction, depth))
        except SightrankError as error:
            if on_error == "raise":
                raise
            return RerankResult.from_failure(candidate_list, ChoiceReadout.name, error)


@dataclass(frozen=True)
class RerankCase:
    """The arguments of one call to `ForwardVLMReranker.rank`, under an id."""

    identifier: str
    query: Input
    candidates: Sequence[Candidate]
    instruction: str | None = None
    depth: int = _MAX_DEPTH


def run_checkpoint_cases(
    processor: Any,
    model: Any,
    cases: Sequence[RerankCase],
    *,
    checkpoint_id: str,
    checkpoint_revision: str,
    dataset: str | Mapping[str, Any],
    seed: int,
    device: object = None,
) -> dict[str, Any]:
    """Run 1 to 16 cases, with one forward pass each, and record what ran.

    Args:
        processor: As for `ForwardVLMReranker`.
        model: As for `ForwardVLMReranker`.
        cases: Each needs a unique id, and an image in its query or candidates.
        checkpoint_id: The model's name, for the record.
        checkpoint_revision: Its revision, for the record.
        dataset: A mapping such as `{"id": ..., "revision": ..., "split": ...}`, or a name.
        seed: torch's seed while the cases run.
        device: As for `ForwardVLMReranker`.

    Returns:
        An evidence record that `json` can write. It has digests in place of the inputs, and no accuracy.

    Raises:
        SightrankError: As for `ForwardVLMReranker.rank`. Invalid `cases` are an `InputError`.
    """
    import torch

    case_ids = {case.identifier for case in cases}
    if not 1 <= len(cases) <= _MAX_CASES or len(case_ids) < len(cases):
        raise InputError(f"There must be 1 to {_MAX_CASES} cases, each with a unique id.")
    reranker = ForwardVLMReranker(processor, model, device=device)
    case_records = [_describe_inputs(reranker._ranker, case) for case in cases]

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for case, case_record in zip(cases, case_records, strict=True):
            result = reranker.rank(case.query, case.candidates, instruction=case.instruction, depth=case.depth)
            case_record.update(_serialize_result(result))

    model_info = replace(reranker._ranker.model_info, name=checkpoint_id, revision=checkpoint_revision)
    run_record = {
        "seed": seed,
        "forward_passes": sum(case_record["forward_passes"] for case_record in case_records),
        "prompt_tokens": sum(case_record["prompt_tokens"] for case_record in case_records),
        "cases": case_records,
    }
    return build_evidence_record(model_info, _describe_dataset(dataset), run_record)


def _describe_dataset(dataset: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(dataset, str):
        dataset = {"id": dataset, "revision": None, "split": None}
    return {key: to_public_name(value) if isinstance(value, str) else value for key, value in dataset.items()}


def _serialize_result(result: RerankResult) -> dict[str, Any]:
    return {
        "ranked_indices": result.ranked_indices,
        "probabilities": result.probabilities,
        "label_mass": result.label_mass,
        "label_ids": result.label_ids,
        "label_logits": result.label_logits,
        "images": result.images,
        "forward_passes": result.forward_passes,
        "prompt_tokens": result.prompt_tokens,
    }


def _describe_inputs(ranker: CascadeRanker, case: RerankCase) -> dict[str, Any]:
    query = parse_content(case.query, f"the query of case {case.identifier}")
    candidates = ranker.preprocessor.load_candidates(wrap_candidates(case.candidates)[: case.depth])
    if not candidates or not any(content.images for content in (query, *candidates)):
        raise InputError(f"Case {case.identifier} needs a candidate, and an image in its query or within its depth.")
    return {
        "id": to_public_name(case.identifier),
        "instruction_digest": hash_values(case.instruction or DEFAULT_INSTRUCTION),
        "query_digest": query.digest,
        "candidate_digests": [content.digest for content in candidates],
    }
