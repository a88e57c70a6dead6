"""Rerank images, PDF pages and text from a vision-language model's next-token probabilities."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sightrank._util.progress import on_progress
    from sightrank.config import DEFAULT_MODEL
    from sightrank.diagnostics import Diagnostic, DiagnosticCode
    from sightrank.documents.files import pdf_pages, read_file
    from sightrank.documents.inputs import Handle, MultimodalInput, RerankCandidate
    from sightrank.errors import (
        ContextError,
        HandleError,
        InputError,
        LimitError,
        ModelError,
        ServerError,
        SightrankError,
        StorageError,
        UnreadableError,
    )
    from sightrank.paper import ForwardVLMReranker, RerankCase, run_checkpoint_cases
    from sightrank.request import RerankRequest
    from sightrank.reranker import Reranker
    from sightrank.result import Coverage, Hit, RerankResult

__version__ = "0.3.0"

__all__ = [
    "DEFAULT_MODEL",
    "ContextError",
    "Coverage",
    "Diagnostic",
    "DiagnosticCode",
    "ForwardVLMReranker",
    "Handle",
    "HandleError",
    "Hit",
    "InputError",
    "LimitError",
    "ModelError",
    "MultimodalInput",
    "RerankCandidate",
    "RerankCase",
    "RerankRequest",
    "RerankResult",
    "Reranker",
    "ServerError",
    "SightrankError",
    "StorageError",
    "UnreadableError",
    "__version__",
    "on_progress",
    "pdf_pages",
    "read_file",
    "run_checkpoint_cases",
]

# Each name is imported at its first use, so that `--help` and child processes don't import the whole package.
_MODULE_BY_NAME = {
    "on_progress": "_util.progress",
    "DEFAULT_MODEL": "config",
    "Diagnostic": "diagnostics",
    "DiagnosticCode": "diagnostics",
    "pdf_pages": "documents.files",
    "read_file": "documents.files",
    "Handle": "documents.inputs",
    "MultimodalInput": "documents.inputs",
    "RerankCandidate": "documents.inputs",
    "ContextError": "errors",
    "HandleError": "errors",
    "InputError": "errors",
    "LimitError": "errors",
    "ModelError": "errors",
    "ServerError": "errors",
    "SightrankError": "errors",
    "StorageError": "errors",
    "UnreadableError": "errors",
    "ForwardVLMReranker": "paper",
    "RerankCase": "paper",
    "run_checkpoint_cases": "paper",
    "RerankRequest": "request",
    "Reranker": "reranker",
    "Coverage": "result",
    "Hit": "result",
    "RerankResult": "result",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker would otherwise accept any misspelled name

    def __getattr__(name):
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
