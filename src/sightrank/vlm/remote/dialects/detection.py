"""Detects which dialect a server speaks."""

from typing import Any

from sightrank.errors import ServerError
from sightrank.vlm.remote.connection import Connection
from sightrank.vlm.remote.dialects.base import Dialect
from sightrank.vlm.remote.dialects.jev import JevDialect
from sightrank.vlm.remote.dialects.ollama import OllamaDialect
from sightrank.vlm.remote.dialects.openai import LlamaCppDialect, OpenAiDialect, SgLangDialect
from sightrank.vlm.remote.dialects.vllm import VllmDialect, VllmPoolingDialect
from sightrank.vlm.remote.discovery import ServedModel


def detect_dialect(connection: Connection, model: ServedModel) -> type[Dialect]:
    """Select the dialect from the model's owner, and probe for routes where that is ambiguous."""
    if _is_jev(connection, model):
        return JevDialect

    match model.owner:
        case "vllm":
            return VllmPoolingDialect if _is_pooling_runner(connection, model) else VllmDialect
        case "sglang":
            return SgLangDialect
        case "llamacpp":
            return LlamaCppDialect
        case _:
            return OllamaDialect if _is_ollama(connection) else OpenAiDialect


def _is_jev(connection: Connection, model: ServedModel) -> bool:
    if connection.route:
        return connection.route == "decide"
    return "jev" in model.name.lower() and _probe_route(connection, "/v1/decide/info") is not None


def _is_pooling_runner(connection: Connection, model: ServedModel) -> bool:
    if "rerank" not in f"{model.name} {model.root}".lower():
        return False
    response = _probe_route(connection, "/v1/rerank", {"model": model.name, "query": "a", "documents": ["b"]})
    return isinstance(response, dict) and "results" in response


def _is_ollama(connection: Connection) -> bool:
    response = _probe_route(connection, "/api/ps")
    return isinstance(response, dict) and "models" in response


def _probe_route(connection: Connection, path: str, body: object = None) -> Any:
    """Return the route's response, or None if the server has no such route."""
    try:
        return connection.request_json(path, body)
    except ServerError:
        return None
