"""`sightrank rank`."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from sightrank._util.parallel import map_concurrently
from sightrank._util.progress import report_progress
from sightrank.cli.model_options import ModelOptions, add_model_options
from sightrank.cli.options import Instruction, Json, QueryImage, Top, expand_path_arguments
from sightrank.cli.output import print_json, print_result, print_warning
from sightrank.cli.progress import show_progress, show_ranking_progress
from sightrank.cli.streams import ExitCode
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.files import read_file
from sightrank.documents.inputs import MultimodalInput, RerankCandidate, parse_content
from sightrank.documents.jsonl import parse_object, read_json_lines
from sightrank.errors import InputError, SightrankError
from sightrank.reranker import Reranker
from sightrank.scoring.effort import Effort


@add_model_options
def run_rank(
    model_options: ModelOptions,
    query: Annotated[str | None, Argument(help="The query, as text.")] = None,
    files: Annotated[list[Path] | None, Argument(help="Images and documents.")] = None,
    query_image: QueryImage = None,
    requests: Annotated[Path | None, Option(help="Rank a JSON Lines file of requests, and print JSON Lines.")] = None,
    instruction: Instruction = None,
    depth: Annotated[int | None, Option(min=1, help="Rerank only this many, from the first.")] = None,
    top: Top = None,
    as_json: Json = False,
) -> None:
    """Rank the pages, images and passages of these files."""
    rank_options: dict[str, Any] = {"instruction": instruction, "depth": depth, "top_k": top}
    if requests and query is None and not query_image:
        _rank_requests(model_options, Path(os.path.expanduser(requests)), rank_options)
        return
    if requests or query is None or not files:
        raise InputError("Give either QUERY and at least one FILE, or --requests.")

    candidates, diagnostics = _read_candidates(expand_path_arguments(files))
    with show_ranking_progress(as_json) as show_first_order:
        reranker = Reranker(**model_options)
        rank_candidates = partial(reranker.rank, MultimodalInput(query, query_image or ()), candidates, **rank_options)
        if show_first_order and _needs_first_order(reranker, candidates):
            with suppress(InputError):  # the options exclude low effort, or the final ranking raises it too
                show_first_order(rank_candidates(effort="low"), top)
        result = rank_candidates()
    result = replace(result, diagnostics=diagnostics + result.diagnostics)
    print_result(result, result.hits[:top], as_json)


def _needs_first_order(reranker: Reranker, candidates: list[RerankCandidate]) -> bool:
    """Return whether the VLM may run on this machine, where it reuses the OCR and embeddings of a first ranking."""
    if not reranker.is_local or reranker.components.resolve_effort(None) is Effort.LOW:
        return False
    return any(parse_content(candidate.content, candidate.identifier).images for candidate in candidates)


def _read_candidates(paths: list[Path]) -> tuple[list[RerankCandidate], list[Diagnostic]]:
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a directory. `sightrank search` takes directories.")
    candidates = []
    notes: list[str] = []
    for path in paths:
        candidates += read_file(path, notes)
    return candidates, [Diagnostic(DiagnosticCode.PARTIAL_READ, note) for note in notes]


def _rank_requests(model_options: ModelOptions, path: Path, default_options: dict[str, Any]) -> None:
    """Print a result for each line of `path`. A line that fails gets an error, and the others are still ranked."""
    lines = read_json_lines(path)
    if not lines:
        raise InputError(f"{path} holds no request.")

    has_failure = False
    with show_progress():
        reranker = Reranker(**model_options)
        rank_line = partial(_rank_line, reranker, path.parent, default_options)
        thread_count = 1 if reranker.is_local else model_options["concurrency"]
        for completed_count, output in enumerate(map_concurrently(rank_line, lines, thread_count), start=1):
            print_json(output)
            report_progress("Requests", completed_count, len(lines))
            if output["failure_type"]:
                has_failure = True
            if "error" in output:
                print_warning(f"error: {output['error']}")
    if has_failure:
        raise Exit(ExitCode.PARTIAL_FAILURE)


def _rank_line(
    reranker: Reranker, base_directory: Path, default_options: dict[str, Any], located_line: tuple[str, str]
) -> dict[str, Any]:
    from sightrank.cli.requests import parse_rank_arguments  # pydantic takes 0.1 s to import

    location, line = located_line
    record: dict[str, Any] = {}
    try:
        record = parse_object(location, line)
        arguments = default_options | parse_rank_arguments(record, base_directory, location)
        result = reranker.rank(**arguments)
    except SightrankError as error:
        message = str(error) if str(error).startswith(location) else f"{location}: {error}"
        return {"id": record.get("id"), "failure_type": type(error).__name__, "error": message}
    return {"id": record.get("id")} | result.to_dict(default_options["top_k"])
