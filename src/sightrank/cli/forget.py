"""`sightrank forget`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from sightrank._util.disk import get_user_cache_directory
from sightrank.cli.logs import Verbose
from sightrank.cli.options import CacheDir
from sightrank.cli.output import print_notes
from sightrank.diagnostics import render_notes
from sightrank.search import forgetting
from sightrank.storage.store import Store


def run_forget(
    paths: Annotated[list[Path], Argument(help="Files and directories. They need no longer exist.")],
    cache_dir: CacheDir = None,
    verbose: Verbose = False,
) -> None:
    """Remove everything that is stored about these files. The files themselves stay."""
    report = forgetting.forget_files(Store(cache_dir or get_user_cache_directory()), paths)
    noun = "file" if report.file_count == 1 else "files"
    print(f"Forgot {report.file_count} indexed {noun}.")
    print_notes(render_notes(report.diagnostics))
