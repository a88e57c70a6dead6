"""The options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from sightrank.documents.access import expand_paths
from sightrank.errors import InputError


def expand_path_arguments(paths: list[Path] | None) -> list[Path]:
    """Expand a leading `~` in each path, since an MCP client starts the command without a shell."""
    return [Path(path) for path in expand_paths(paths or ())]


def check_paths(paths: list[Path] | None) -> list[Path]:
    """Expand `paths`. Raise `InputError` for one that doesn't exist, before any model loads."""
    expanded_paths = expand_path_arguments(paths)
    for path in expanded_paths:
        if not os.path.exists(path):
            raise InputError(f"{path} doesn't exist.")
    return expanded_paths


Json = Annotated[bool, Option("--json", help="Print JSON.")]
Top = Annotated[int | None, Option(min=1, help="The number of hits. A small number saves most of the time.")]
Instruction = Annotated[str | None, Option(help="What makes a candidate relevant.")]
Depth = Annotated[int, Option(min=1, help="How many of the first stage's candidates to rerank.")]
QueryImage = Annotated[
    list[Path] | None, Option(callback=expand_path_arguments, help='An image in the query. QUERY may then be "".')
]
Include = Annotated[list[str] | None, Option(help="Search only files that match this pattern, as in .gitignore.")]
Exclude = Annotated[list[str] | None, Option(help="Skip files that match this pattern, or are at this path.")]
NoIgnore = Annotated[bool, Option("--no-ignore", help="Also read the files that git ignores.")]
CacheDir = Annotated[Path | None, Option(help="Default: your cache directory.")]
