"""Defines the exceptions that sightrank raises, and translates its dependencies' exceptions into them."""

from collections.abc import Iterator
from contextlib import contextmanager


class SightrankError(Exception):
    """The base class of all sightrank errors."""


class InputError(SightrankError, ValueError):
    """An invalid query, candidate, file or option.

    Attributes:
        is_transient: Whether a retry may succeed, as for a file that is locked or that changed while it was read.
    """

    is_transient = False


class LimitError(InputError):
    """An input that exceeds one of the limits in docs/inputs.md."""


class ContextError(InputError):
    """A prompt that exceeds the model's context length. It is rejected before the model runs."""


class HandleError(InputError):
    """A handle whose candidate is no longer stored. Prepare the candidate again."""


class ModelError(SightrankError, RuntimeError):
    """A failure to load or to run a model."""


class UnreadableError(SightrankError):
    """A model or server that doesn't return the log-probabilities that the readout needs."""


class StorageError(SightrankError):
    """A failure to write required output to disk, such as a report, an index or an adapter."""


class ServerError(SightrankError):
    """A model server that is unreachable or overloaded, timed out, or returned an invalid response."""


class MissingExtraError(SightrankError, ImportError):
    """An optional dependency that is not installed. The message names the extra that provides it."""


def build_transient_error(message: str) -> InputError:
    """Build a transient `InputError`, for a file that is temporarily unreadable or that changed while it was read."""
    error = InputError(message)
    error.is_transient = True
    return error


@contextmanager
def translate_model_errors(*additional_types: type[Exception]) -> Iterator[None]:
    """Translate a `RuntimeError`, a `MemoryError` or one of `additional_types` into a `ModelError`.

    torch and OpenVINO both report failures, including exhausted memory, as `RuntimeError`. Wrap only the call into the
    model, so that neither sightrank's bugs nor a progress listener's exceptions are reported as model failures.
    """
    error_types: tuple[type[Exception], ...] = (RuntimeError, MemoryError, *additional_types)
    try:
        yield
    except SightrankError:
        raise
    except error_types as error:
        raise ModelError(f"The model failed: {error}") from error


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Translate a `ModuleNotFoundError` into a `MissingExtraError` that says to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f'{error.name} is not installed. Run: pip install "sightrank[{extra}]"') from error
