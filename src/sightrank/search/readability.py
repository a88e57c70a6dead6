"""Skips the units whose files changed or vanished after indexing, and pages that fail to render."""

from collections.abc import Callable

from sightrank.diagnostics import Diagnostic, describe_skipped_file
from sightrank.documents.inputs import Content
from sightrank.errors import InputError


def call_on_readable[T, R](
    operation: Callable[[list[T]], R], items: list[T], get_content: Callable[[T], Content]
) -> tuple[R, list[Diagnostic]]:
    """Call `operation(items)`, and after an `InputError` call it again without the items that can't be decoded.

    Returns:
        The operation's result, and a diagnostic for each skipped item.

    Raises:
        InputError: The operation failed although every item is readable.
    """
    diagnostics: list[Diagnostic] = []
    while True:
        try:
            return operation(items), diagnostics
        except InputError:
            errors = [_find_read_error(get_content(item)) for item in items]
            if not any(errors):
                raise
        diagnostics += [describe_skipped_file(error) for error in errors if error is not None]
        items = [item for item, error in zip(items, errors, strict=True) if error is None]


def _find_read_error(content: Content) -> InputError | None:
    try:
        for image in content.images:
            image.load()
    except InputError as error:
        return error
    return None
