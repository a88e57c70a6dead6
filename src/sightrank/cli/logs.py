"""`--verbose`: prints this package's log records, and no other library's."""

import logging
import sys
from typing import Annotated

from typer import Option

_PACKAGE_LOGGER = logging.getLogger("sightrank")
_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because the progress bars replace it while they are displayed."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def enable_logging() -> None:
    """Print every record from DEBUG level up to standard error."""
    disable_logging()
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter(_FORMAT))
    _PACKAGE_LOGGER.addHandler(handler)
    _PACKAGE_LOGGER.setLevel(logging.DEBUG)
    _PACKAGE_LOGGER.propagate = False  # the MCP library configures the root logger, which would repeat each record


def disable_logging() -> None:
    """Undo `enable_logging`, if it was called."""
    for handler in list(_PACKAGE_LOGGER.handlers):
        if isinstance(handler, _StderrHandler):
            _PACKAGE_LOGGER.removeHandler(handler)
            _PACKAGE_LOGGER.setLevel(logging.NOTSET)
            _PACKAGE_LOGGER.propagate = True


def _apply_verbose(is_verbose: bool) -> bool:
    if is_verbose:
        enable_logging()
    return is_verbose


Verbose = Annotated[
    bool, Option("--verbose", "-v", callback=_apply_verbose, help="Log model loads, stage timings and cache hits.")
]
