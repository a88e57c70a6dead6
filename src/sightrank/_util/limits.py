"""Defines the documented input limits. All but the parsers' are checked before the work that they bound starts."""

from sightrank.errors import LimitError

# Queries and candidates
MAX_FILE_BYTES = 512 * 2**20
MAX_IMAGE_PIXELS = 80_000_000
MAX_PAGES_PER_FILE = 5_000
MAX_IMAGES_PER_INPUT = 16
MAX_TEXT_CHARACTERS = 1_000_000
MAX_INSTRUCTION_CHARACTERS = 20_000

# Parsers
MAX_PARSER_SECONDS = 20  # CPU time for one PDF page, or for a whole file of another format
MAX_PARSER_MEMORY_BYTES = 2**30
MAX_ARCHIVE_MEMBERS = 10_000
MAX_NESTING_DEPTH = 5  # levels of archives and attachments
MAX_NESTED_FILES = 1_000

# Requests and options
MAX_REQUEST_DOCUMENTS = 1_000  # bounds both the documents and the PDF pages in one HTTP request
MAX_DEPTH = 10_000
MAX_CHOICE_DEPTH = 1_000
DETAIL_RANGE = range(64, 3073)


def check_limit(subject: str, amount: int, limit: int, unit: str) -> None:
    """Raise a `LimitError` that names `subject` if `amount` exceeds `limit`."""
    if amount > limit:
        raise LimitError(f"{subject} has {amount:,} {unit}; the limit is {limit:,}.")
