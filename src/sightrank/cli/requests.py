"""Parses a line of `rank --requests`."""

from pathlib import Path
from typing import Any

from sightrank.documents.inputs import RerankCandidate
from sightrank.documents.items import InputItem, ItemReader
from sightrank.documents.jsonl import normalize_keys, parse_identifier, parse_integer
from sightrank.errors import InputError

_OPTION_KEYS = ("instruction", "depth", "top_k", "first_stage_scores", "on_error", "effort")
_INTEGER_KEYS = ("depth", "top_k")


def parse_rank_arguments(record: dict[str, Any], base_directory: Path, location: str) -> dict[str, Any]:
    """Convert a request to keyword arguments for `Reranker.rank`.

    Args:
        record: The line's JSON object.
        base_directory: The directory that its paths are relative to.
        location: The file and line, for errors.

    Raises:
        InputError: A key is missing or unknown, or a value is invalid.
    """
    _check_keys(record, {"id", "query", "candidates", *_OPTION_KEYS}, location)
    if "query" not in record or not isinstance(record.get("candidates"), list):
        raise InputError(f'{location} needs a "query" and a list of "candidates".')

    options = {key: record[key] for key in _OPTION_KEYS if record.get(key) is not None}
    for key in _INTEGER_KEYS:
        if key in options:
            options[key] = parse_integer(options[key], key, location)

    load_item = ItemReader(base_directory)
    candidates = [
        _parse_candidate(value, index, load_item, location) for index, value in enumerate(record["candidates"])
    ]
    return {"query": _parse_query(record["query"], load_item, location), "candidates": candidates, **options}


def _parse_query(value: Any, load_item: ItemReader, location: str) -> Any:
    if not isinstance(value, dict):
        return value
    fields = normalize_keys(value)
    _check_keys(fields, set(InputItem.model_fields), location)
    return load_item(fields, location)


def _parse_candidate(value: Any, index: int, load_item: ItemReader, location: str) -> Any:
    if not isinstance(value, dict):
        return value
    fields = normalize_keys(value)
    _check_keys(fields, {*InputItem.model_fields, "id", "metadata"}, location)
    candidate_id = parse_identifier(fields.get("id", index), location)
    return RerankCandidate(candidate_id, load_item(fields, location), fields.get("metadata"))


def _check_keys(record: dict[str, Any], allowed_keys: set[str], location: str) -> None:
    unknown_keys = sorted(record.keys() - allowed_keys)
    if unknown_keys:
        raise InputError(
            f"{location} has the unknown key {unknown_keys[0]!r}. The keys are {', '.join(sorted(allowed_keys))}."
        )
