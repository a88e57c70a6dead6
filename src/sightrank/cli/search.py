"""`sightrank search`, `sightrank index` and `sightrank forget`."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from sightrank._util.disk import translate_write_errors, write_atomically
from sightrank.cli.model_options import ModelOptions, add_model_options, apply_default_cache_dir
from sightrank.cli.options import (
    Depth,
    Exclude,
    Include,
    Instruction,
    Json,
    NoIgnore,
    QueryImage,
    Top,
    check_paths,
)
from sightrank.cli.output import print_notes, print_result, print_warning
from sightrank.cli.progress import show_progress, show_ranking_progress
from sightrank.cli.streams import ExitCode
from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.access import FileFilter
from sightrank.documents.inputs import MultimodalInput
from sightrank.errors import InputError
from sightrank.reranker import Reranker
from sightrank.result import Hit, RerankResult
from sightrank.search.corpus import DirectoryCorpus
from sightrank.search.service import DEFAULT_DEPTH, SearchRequest

_ExistingPaths = Annotated[list[Path], Argument(callback=check_paths, readable=False, help="Files and directories.")]


@add_model_options
def run_search(
    model_options: ModelOptions,
    query: Annotated[str, Argument(help="The query, as text. Exact matches of a phrase in double quotes come first.")],
    paths: _ExistingPaths,
    query_image: QueryImage = None,
    depth: Depth = DEFAULT_DEPTH,
    top: Top = None,
    include: Include = None,
    exclude: Exclude = None,
    no_ignore: NoIgnore = False,
    min_relevance: Annotated[float, Option(min=0, max=1, help="Omit hits below this relevance, such as 0.05.")] = 0,
    instruction: Instruction = None,
    wait: Annotated[
        bool | None,
        Option("--wait/--no-wait", help="Finish indexing before answering. Default: in a pipe, but not in a terminal."),
    ] = None,
    as_json: Json = False,
    html: Annotated[Path | None, Option(help="Also write this HTML file, which shows the pages.")] = None,
) -> None:
    """Find the best pages, images and passages in files and directories."""
    if html and html.suffix.lower() not in (".html", ".htm"):  # or `--html report.pdf notes/` would overwrite the PDF
        raise InputError(f"--html takes the name of an .html file to write, not {html}.")
    if not min_relevance >= 0:  # NaN passes the option's own range check
        raise InputError(f"--min-relevance must be from 0 to 1, not {min_relevance}.")

    with show_ranking_progress(as_json, query) as show_first_order:
        components = Reranker(**apply_default_cache_dir(model_options)).components
        request = SearchRequest(
            query=MultimodalInput(query, query_image or ()),
            corpus=DirectoryCorpus(components.index_manager, paths),
            file_filter=FileFilter(include, exclude, use_gitignore=not no_ignore),
            depth=depth,
            instruction=instruction,
            top_k=top,
            effort=components.resolve_effort(None),
            wait=not sys.stdout.isatty() if wait is None else wait,
        )
        if show_first_order:
            request = replace(request, on_first_order=lambda response: show_first_order(response.result, top))
        result = components.search_service.search(request).result
    hits = result.top(top or len(result), min_relevance)
    if result.hits and not hits:
        diagnostic = Diagnostic(DiagnosticCode.NO_MATCH, f"No hit has a relevance of {min_relevance:g}.")
        result = replace(result, diagnostics=[*result.diagnostics, diagnostic])

    print_result(result, hits, as_json, query)
    if not request.wait and result.coverage and not result.coverage.is_complete:
        print_warning("To finish indexing, add --wait, or run `sightrank index`.")
    if not result.hits:
        raise Exit(ExitCode.BAD_INPUT)
    if html:
        _write_html(Path(os.path.expanduser(html)), query, result, hits)


@add_model_options
def run_index(
    model_options: ModelOptions,
    paths: _ExistingPaths,
    include: Include = None,
    exclude: Exclude = None,
    no_ignore: NoIgnore = False,
    no_prepare: Annotated[bool, Option("--no-prepare", help="Stop once the index is complete.")] = False,
) -> None:
    """Index files and directories completely. Then have the VLM encode the pages that --effort would show it."""
    with show_progress():
        reranker = Reranker(**apply_default_cache_dir(model_options))
        report = reranker.index(
            paths, include=include or (), exclude=exclude or (), prepare=not no_prepare, use_gitignore=not no_ignore
        )

    print(f"Indexed {report.candidates} pages, images and passages from {report.files} files.")
    if report.preparable:
        summary = f"{report.prepared} of the {report.preparable} pages and images that the VLM would see are prepared."
        if report.prepared < report.preparable:
            summary += " The rest are read when a search needs them."
        print(summary)
    print_notes(report.notes)
    if not report.candidates:
        raise InputError("There is no readable file to index.")


def _write_html(path: Path, query: str, result: RerankResult, hits: list[Hit]) -> None:
    from sightrank.web import render_search_page  # Jinja is needed only here

    with translate_write_errors(path):
        write_atomically(path, render_search_page(query, result, hits).encode(errors="replace"))
