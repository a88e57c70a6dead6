"""Asks a server which model it serves, and which software it runs."""

from dataclasses import dataclass
from typing import Any

from sightrank.errors import ServerError
from sightrank.vlm.remote.connection import Connection

SIGHTRANK_OWNER = "sightrank"  # "owned_by" in the model list of `sightrank serve`
_DEFAULT_CONTEXT_TOKENS = 8192  # for servers that don't state it; they still refuse a prompt that doesn't fit
_MAX_MODELS_IN_ERROR = 10


@dataclass(frozen=True)
class ServedModel:
    """An entry of /v1/models.

    Attributes:
        name: The name to send in requests.
        owner: "owned_by", which identifies the server's software.
        root: The checkpoint that vLLM loaded under `name`.
        context_tokens: The maximum length of a prompt.
    """

    name: str
    owner: str | None
    root: str | None
    context_tokens: int

    @property
    def is_sightrank(self) -> bool:
        """Whether the server is another sightrank, which ranks whole lists and takes no prompt."""
        return self.owner == SIGHTRANK_OWNER


def discover_model(connection: Connection, name: str | None) -> ServedModel:
    """Return the model called `name`, or for None the server's only model.

    Raises:
        ServerError: The server is unreachable, or has no such model, or has several and `name` is None.
    """
    with connection.translate_parse_errors():
        cards_by_name = {card["id"]: card for card in connection.request_json("/v1/models")["data"]}
        if f"{name}:latest" in cards_by_name:  # Ollama's default tag
            name = f"{name}:latest"
        card = cards_by_name.get(name) or next(iter(cards_by_name.values()))
        model = ServedModel(name or str(card["id"]), card.get("owned_by"), card.get("root"), _get_context_tokens(card))

    # llama.cpp names its one model after a file, and answers to any name.
    accepts_name = len(cards_by_name) == 1 and (not name or model.owner == "llamacpp")
    if name not in cards_by_name and not accepts_name:
        names = ", ".join(list(cards_by_name)[:_MAX_MODELS_IN_ERROR])
        raise ServerError(f"{connection.url} serves {names}. Pass one of them as the model.")
    return model


def _get_context_tokens(card: dict[str, Any]) -> int:
    if card.get("max_model_len"):  # vLLM and SGLang
        return int(card["max_model_len"])
    llama_cpp_metadata = card.get("meta") or {}
    return int(llama_cpp_metadata.get("n_ctx") or _DEFAULT_CONTEXT_TOKENS)
