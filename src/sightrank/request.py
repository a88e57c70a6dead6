"""The arguments of a ranking, and the checks on them that raise under any `on_error`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

import numpy as np

from sightrank._util import limits
from sightrank.documents.inputs import Candidate, Handle, Input
from sightrank.errors import InputError, SightrankError
from sightrank.scoring.effort import EffortName

OnError = Literal["raise", "keep_first_stage"]


@dataclass(frozen=True)
class RerankRequest:
    """The arguments of one call to `Reranker.rank`, for `rank_many`."""

    query: Input | Handle
    candidates: Iterable[Candidate]
    instruction: str | None = None
    depth: int | None = None
    first_stage_scores: Sequence[float] | None = None
    on_error: OnError = "raise"
    top_k: int | None = None
    effort: EffortName | None = None


def parse_request(value: object) -> RerankRequest:
    """Convert a (query, candidates) pair or a mapping of `rank`'s arguments. Raise `InputError` for anything else."""
    if isinstance(value, RerankRequest):
        return value
    try:
        if isinstance(value, Mapping):
            return RerankRequest(**value)
        return RerankRequest(*value)  # type: ignore[misc]
    except TypeError as error:
        raise InputError(
            f"A request must be a (query, candidates) pair, or rank's arguments by name: {error}."
        ) from error


@contextmanager
def annotate_errors(request_index: int) -> Iterator[None]:
    """Add `request_index` to any exception from the block. The exception keeps its type and its cause."""
    try:
        yield
    except SightrankError as error:
        error.args = (f"Request {request_index}: {error}",)
        raise
    except Exception as error:
        error.add_note(f"Raised by request {request_index} of rank_many.")
        raise


def check_count(name: str, value: object) -> None:
    """Raise `InputError` unless the option `name` is None or a positive integer."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number from 1, or None for all, not {value!r}.")


def check_depth(depth: int | None, candidate_count: int = 0) -> None:
    """Raise `InputError` if `depth` is invalid, or leaves too many of `candidate_count` candidates to be ranked."""
    check_count("depth", depth)
    ranked_count = candidate_count if depth is None else min(int(depth), candidate_count)
    limits.check_limit("The list", ranked_count, limits.MAX_DEPTH, "candidates within the depth")


def check_on_error(on_error: object) -> None:
    """Raise `InputError` unless `on_error` is one of `OnError`."""
    if on_error not in get_args(OnError):
        raise InputError(f'on_error must be "raise" or "keep_first_stage", not {on_error!r}.')


def check_first_stage_scores(scores: Sequence[float], candidate_count: int, depth: int | None) -> None:
    """Raise `InputError` unless there is one number for each candidate, and those within `depth` are finite."""
    try:
        values = np.asarray(scores, dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"first_stage_scores must be numbers: {error}.") from error
    if values.shape != (candidate_count,) or not np.isfinite(values[:depth]).all():
        raise InputError(
            f"first_stage_scores must hold one finite number for each of the {candidate_count} candidates."
        )
