"""Structured warnings. A stage returns them with its result, and `notes` renders them for users."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto


class DiagnosticCode(StrEnum):
    """The cause of a diagnostic."""

    # Inputs
    BLANK_CANDIDATE = auto()
    TRUNCATED_TEXT = auto()
    RESIZED_IMAGE = auto()
    PARTIAL_READ = auto()
    IGNORED_OPTION = auto()

    # Files
    SKIPPED_FILE = auto()
    GITIGNORE_RULE = auto()
    UNMATCHED_PATTERN = auto()
    INCOMPLETE_INDEX = auto()
    NO_FILES = auto()
    FILE_STILL_SERVED = auto()

    # Scores
    LOW_LABEL_MASS = auto()
    REDUCED_WINDOW = auto()
    UNCALIBRATED = auto()
    NO_MATCH = auto()
    RANKING_FAILURE = auto()
    SERVER_NOTE = auto()

    # Storage
    CACHE_EVICTION = auto()
    STORAGE_FAILURE = auto()

    # Evaluation and tuning
    DATASET = auto()
    TRAINING = auto()


@dataclass(frozen=True)
class Diagnostic:
    """A condition that affected a result without being an error. `message` may contain file names."""

    code: DiagnosticCode
    message: str


def render_notes(diagnostics: Iterable[Diagnostic]) -> list[str]:
    """Return the text that users see for each diagnostic."""
    return [diagnostic.message for diagnostic in diagnostics]


def truncate_notes(notes: Sequence[str], max_count: int) -> list[str]:
    """Return the first `max_count` notes, followed by the number of omitted ones."""
    omitted_count = len(notes) - max_count
    if omitted_count <= 0:
        return list(notes)
    return [*notes[:max_count], f"… and {omitted_count:,} more notes."]


def describe_skipped_file(cause: object) -> Diagnostic:
    """Build the diagnostic for a file or page that was left out. `cause` names it."""
    return Diagnostic(DiagnosticCode.SKIPPED_FILE, f"Skipped: {cause}")
