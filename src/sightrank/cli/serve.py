"""`sightrank serve` and `sightrank mcp`."""

import os
import socket
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sightrank.cli.model_options import ModelOptions, add_model_options, apply_default_cache_dir
from sightrank.cli.options import Exclude, Include, NoIgnore, check_paths
from sightrank.cli.output import print_first_notes, print_warning
from sightrank.cli.progress import show_progress
from sightrank.diagnostics import render_notes
from sightrank.documents.access import FileFilter
from sightrank.documents.scanning import scan_paths
from sightrank.errors import InputError, require_extra
from sightrank.reranker import Reranker


@add_model_options
def run_http_server(
    model_options: ModelOptions,
    paths: Annotated[
        list[Path] | None, Argument(callback=check_paths, readable=False, help="Directories to search.")
    ] = None,
    host: Annotated[str, Option(help="Any address but loopback needs SIGHTRANK_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8765,
    allow_host: Annotated[list[str] | None, Option(help="Fetch documents' URLs from this HOST or HOST:PORT.")] = None,
    queue: Annotated[int, Option(min=1, help="The maximum number of waiting or running requests; more get 429.")] = 32,
    include: Include = None,
    exclude: Exclude = None,
    no_ignore: NoIgnore = False,
) -> None:
    """Load the models, then serve the HTTP API and the search page. With PATHS, it also indexes and searches them."""
    with require_extra("server"):
        from sightrank.server.admission import API_KEY_VARIABLE, is_loopback
        from sightrank.server.app import create_app, create_server
        from sightrank.server.warm_up import warm_up_reranker

    api_key = os.environ.get(API_KEY_VARIABLE, "").strip() or None
    if not api_key and not is_loopback(host):
        raise InputError(f"Other machines could reach {host!r}, so it needs an API key. Set {API_KEY_VARIABLE}.")
    file_filter = FileFilter(include, exclude, use_gitignore=not no_ignore)
    _warn_of_unmatched_patterns(paths or [], file_filter)

    _open_listener(host, port).close()  # a port that is in use fails before the models load

    # Clients' documents reach the disk only if the operator named a cache directory.
    stores_documents = model_options["cache_dir"] is not None
    if paths:
        model_options = apply_default_cache_dir(model_options)
    with show_progress():
        reranker = Reranker(**model_options)
        # The port stays closed meanwhile, so that no kind of health check passes and no request waits for a model.
        warm_up_reranker(reranker)
    app = create_app(
        reranker, queue, api_key, allow_host or (), paths or (), file_filter, stores_documents=stores_documents
    )

    listener = _open_listener(host, port)
    url_host = f"[{host}]" if listener.family == socket.AF_INET6 else host
    print_warning(f"Serving on http://{url_host}:{listener.getsockname()[1]}")
    create_server(app).run([listener])


@add_model_options
def run_mcp_server(
    model_options: ModelOptions,
    paths: Annotated[list[Path], Argument(callback=check_paths, readable=False, help="Directories to search.")],
    include: Include = None,
    exclude: Exclude = None,
    no_ignore: NoIgnore = False,
) -> None:
    """Let an agent search and read these directories: an MCP server on standard input and output."""
    with require_extra("mcp"):
        from sightrank.integrations.mcp import create_server

    file_filter = FileFilter(include, exclude, use_gitignore=not no_ignore)
    server = create_server(lambda: Reranker(**apply_default_cache_dir(model_options)), paths, file_filter)
    server.run()


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"Can't listen on {host}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _warn_of_unmatched_patterns(paths: list[Path], file_filter: FileFilter) -> None:
    """Warn before any client connects, because a mistyped exclusion would serve the files that it was meant to hide."""
    if file_filter.has_patterns:
        policy = scan_paths(paths, file_filter).policy
        print_first_notes(render_notes(policy.describe_unmatched_patterns()))
