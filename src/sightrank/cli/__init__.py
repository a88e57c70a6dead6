"""The command line. Results go to standard output; progress, notes, logs and errors go to standard error."""

import atexit
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import typer

from sightrank import __version__
from sightrank.cli.logs import Verbose, disable_logging
from sightrank.cli.streams import ExitCode, check_stdout
from sightrank.errors import InputError, SightrankError


class _Command(NamedTuple):
    function: str  # MODULE:NAME in this package; its docstring is the command's own help
    summary: str  # for the list of commands


_COMMANDS = {
    "rank": _Command("rank:run_rank", "Rank the pages, images and passages of files."),
    "search": _Command("search:run_search", "Search files and directories."),
    "index": _Command("search:run_index", "Index files and directories ahead of a search."),
    "forget": _Command("forget:run_forget", "Remove everything that is stored about files."),
    "serve": _Command("serve:run_http_server", "Serve the HTTP API and the search page."),
    "mcp": _Command("serve:run_mcp_server", "Serve directories to an agent, over MCP."),
    "tune": _Command("tune:run_tune", "Train an adapter."),
    "cache": _Command("cache:run_cache", "Show, clear or repair what is stored."),
    "fetch": _Command("models:run_fetch", "Download and compile the models."),
    "check": _Command("models:run_check", "Test the readouts and the fast path on a model."),
    "eval": _Command("evaluate:run_eval", "Measure whether reranking beats your first stage."),
}


def run_process() -> None:
    """Run `main` as the whole process, and skip the interpreter's teardown, which frees each model and module."""
    exit_code: object = None

    def exit_without_teardown() -> None:
        if isinstance(exit_code, int):  # an uncaught exception keeps the normal shutdown
            os._exit(exit_code)  # `main` has flushed standard output, and standard error is line-buffered

    # Exit handlers run in reverse order, after the threads are joined. So those of the command, which kill its child
    # processes and delete its temporary files, run before this one.
    atexit.register(exit_without_teardown)
    try:
        main()
    except SystemExit as exit_request:
        exit_code = exit_request.code
        raise


def main() -> None:
    """Run the command in `sys.argv`, and raise `SystemExit`."""
    # Only the command sets this, since a library must not change its host process's environment.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a snippet may have characters that the console can't encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with check_stdout():
            _create_app(sys.argv[1:])(prog_name="sightrank")
    except SightrankError as error:
        from sightrank.cli.output import print_warning  # it imports NumPy, which --help and --version don't need

        print_warning(f"error: {error}")
        sys.exit(ExitCode.BAD_INPUT if isinstance(error, InputError) else ExitCode.FAILURE)
    finally:
        disable_logging()


def _create_app(arguments: Sequence[str]) -> typer.Typer:
    """Create the application, importing only the command that `arguments` select."""
    app = typer.Typer(
        help="Rerank images, PDF pages and text with a vision-language model.",
        epilog="Exit codes: 0 done; 1 the model, server or disk failed; 2 bad input; 3 done, but some items failed.",
        callback=_accept_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    # No global option takes a value, so the first other argument is the command.
    selected_name = next((argument for argument in arguments if not argument.startswith("-")), None)
    for name, command in _COMMANDS.items():
        function = pkgutil.resolve_name(f"{__name__}.{command.function}") if name == selected_name else _list_command
        app.command(name, short_help=command.summary)(function)
    return app


def _list_command() -> None:
    """Represent a command that isn't selected, for the help and for the suggestion after a mistyped name."""


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"sightrank {__version__}")
        raise typer.Exit()


def _accept_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version, and exit.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Declare the options that precede the command. Their callbacks apply them."""
