"""Reads the settings that are saved beside an encoder's weights, without importing torch."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sightrank.encoders.spec import Role
from sightrank.errors import ModelError
from sightrank.runtime.checkpoint import Checkpoint

MAX_TOKENS = 512  # the maximum sequence length that small encoders are usually trained on
_DEFAULT_PATCH_SIZE = 16  # transformers' default for SigLIP, which a config.json omits
_POOLINGS_BY_LEGACY_MODE = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "lasttoken"}
_TEXT_MODULES = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}  # in order of precedence


@dataclass(frozen=True)
class EncoderConfig:
    """The sentence-transformers settings that the engines apply."""

    pooling: str = "logit"
    query_prompt: str = ""
    document_prompt: str = ""
    max_seq_length: int | None = None
    truncate_dim: int | None = None
    do_lower_case: bool = False
    scales_embeddings: bool = False  # the input embedding layer multiplies its rows by a constant
    # The active settings that 0.3.0 ignored. They are hashed into the embedding space, so its embeddings aren't reused.
    space_settings: dict[str, object] = field(default_factory=dict)


def read_encoder_config(checkpoint: Checkpoint, role: Role) -> EncoderConfig:
    """Read and validate an encoder's settings.

    Args:
        checkpoint: The model.
        role: The encoder type to load it as.

    Returns:
        Its settings, or the defaults for an image encoder, which has none.

    Raises:
        ModelError: The settings are unreadable, or the engines do not implement one of them.
    """
    try:
        if checkpoint.lora_directory:
            raise ValueError("it is a LoRA adapter, which must be merged into its base model first")
        if role == "picture":
            return EncoderConfig()
        return _parse_config(checkpoint, role)
    except ValueError as error:
        raise ModelError(f"{checkpoint.name} can't be loaded as the {role} encoder: {error}") from error
    except (OSError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"{checkpoint.name} has unreadable sentence-transformers settings: {error!r}") from error


def read_patch_size(checkpoint: Checkpoint) -> int:
    """Return the side of a SigLIP model's image patches, in pixels."""
    vision_config = read_json(checkpoint.directory / "config.json").get("vision_config", {})
    return int(vision_config.get("patch_size", _DEFAULT_PATCH_SIZE))


def read_json(path: Path) -> Any:
    """Parse a JSON file, or return an empty dictionary if it is missing."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def _parse_config(checkpoint: Checkpoint, role: Role) -> EncoderConfig:
    directory = checkpoint.directory
    module_paths = _read_module_paths(directory, role)
    model_settings = read_json(directory / "config_sentence_transformers.json")
    transformer_settings = read_json(directory / "sentence_bert_config.json")
    if transformer_settings.get("tokenizer_name_or_path"):
        raise ValueError("tokenizer_name_or_path is not supported; save the tokenizer with the model")

    if role == "text":
        config = _parse_text_settings(directory, module_paths, model_settings)
        legacy_prompts = _get_legacy_prompts(model_settings)
    else:
        config = EncoderConfig(query_prompt=_get_default_prompt(model_settings))
        legacy_prompts = ("", "")

    config = replace(
        config,
        max_seq_length=transformer_settings.get("max_seq_length"),
        do_lower_case=bool(transformer_settings.get("do_lower_case")),
        scales_embeddings=checkpoint.family.startswith("gemma"),
    )
    return replace(config, space_settings=_collect_space_settings(config, legacy_prompts))


def _parse_text_settings(
    directory: Path, module_paths: dict[str, str], model_settings: dict[str, Any]
) -> EncoderConfig:
    query_prompt = _select_prompt(model_settings, "query")
    document_prompt = _select_prompt(model_settings, "document")
    pooling_settings = read_json(directory / module_paths["Pooling"] / "config.json")
    pooling = _parse_pooling(pooling_settings, has_prompt=bool(query_prompt or document_prompt))
    truncate_dim = _parse_truncate_dim(model_settings)
    _check_similarity(model_settings, is_normalized="Normalize" in module_paths and not truncate_dim)
    return EncoderConfig(pooling, query_prompt, document_prompt, truncate_dim=truncate_dim)


def _get_legacy_prompts(model_settings: dict[str, Any]) -> tuple[str, str]:
    """Return the query prompt and the document prompt that 0.3.0 applied."""
    prompts = model_settings.get("prompts") or {}
    query_prompt = prompts.get("query") or ""
    document_prompt = prompts.get("document") or prompts.get("passage") or ""
    return query_prompt, document_prompt


def _collect_space_settings(config: EncoderConfig, legacy_prompts: tuple[str, str]) -> dict[str, object]:
    """Return the active settings that 0.3.0 ignored. Their keys and their order are hashed into stored keys."""
    prompts = (config.query_prompt, config.document_prompt)
    settings = {
        "prompts": prompts if prompts != legacy_prompts else None,
        "truncate_dim": config.truncate_dim,
        "do_lower_case": config.do_lower_case,
        "scales_embeddings": config.scales_embeddings,
    }
    return {name: value for name, value in settings.items() if value}


def _read_module_paths(directory: Path, role: Role) -> dict[str, str]:
    """Return each module's subdirectory, by class name."""
    modules = read_json(directory / "modules.json")
    for module in modules:
        if not module["type"].startswith("sentence_transformers."):
            raise ValueError(f"its module {module['type']} needs remote code, which is never run")
    class_names = [module["type"].rpartition(".")[2] for module in modules]
    if role == "text" and class_names not in _TEXT_MODULES:
        raise ValueError(
            "a text encoder must be a sentence-transformers model of a Transformer, a Pooling and an optional "
            f"Normalize, and its modules are {class_names}"
        )
    if role == "cross" and class_names not in ([], ["Transformer"]):
        raise ValueError(f"a cross-encoder must be a single Transformer, and its modules are {class_names}")
    return {name: module["path"] for name, module in zip(class_names, modules, strict=True)}


def _get_default_prompt(model_settings: dict[str, Any]) -> str:
    prompts = model_settings.get("prompts") or {}
    return prompts.get(model_settings.get("default_prompt_name")) or ""


def _select_prompt(model_settings: dict[str, Any], task: str) -> str:
    """Return the prompt of `task`, "query" or "document", or else the default prompt.

    An empty prompt counts as absent, because sentence-transformers saves one for each task that has none.
    """
    prompts = model_settings.get("prompts") or {}
    for name in _PROMPT_NAMES[task]:
        if prompts.get(name):
            return str(prompts[name])
    default_prompt = _get_default_prompt(model_settings)
    default_name = model_settings.get("default_prompt_name")
    if default_prompt and any(default_name in names for names in _PROMPT_NAMES.values()):
        raise ValueError(
            f"default_prompt_name={default_name!r} is ambiguous without a {task} prompt: sentence-transformers applies "
            f"it in encode(), but not in encode_{task}(). Remove default_prompt_name, or add a {task} prompt"
        )
    return default_prompt


def _parse_pooling(pooling_settings: dict[str, Any], *, has_prompt: bool) -> str:
    pooling: str = pooling_settings.get("pooling_mode") or _parse_legacy_pooling(pooling_settings)
    if pooling not in _POOLINGS_BY_LEGACY_MODE.values():
        raise ValueError(f"its pooling is {pooling}, not one of {', '.join(_POOLINGS_BY_LEGACY_MODE.values())}")
    if has_prompt and pooling != "lasttoken" and not pooling_settings.get("include_prompt", True):
        raise ValueError(f"include_prompt=False is not supported with a prompt and {pooling} pooling")
    return pooling


def _parse_legacy_pooling(pooling_settings: dict[str, Any]) -> str:
    """Parse the older format, which has a boolean for each mode. Several enabled modes are joined with "+"."""
    poolings = []
    for key, is_enabled in pooling_settings.items():
        if key.startswith("pooling_mode_") and is_enabled:
            mode = key.removeprefix("pooling_mode_")
            poolings.append(_POOLINGS_BY_LEGACY_MODE.get(mode, mode))
    return "+".join(poolings)


def _parse_truncate_dim(model_settings: dict[str, Any]) -> int | None:
    truncate_dim = model_settings.get("truncate_dim")
    if truncate_dim is None or (isinstance(truncate_dim, int) and truncate_dim > 0):
        return truncate_dim
    raise ValueError(f"truncate_dim={truncate_dim!r} is not a positive integer")


def _check_similarity(model_settings: dict[str, Any], *, is_normalized: bool) -> None:
    """Require the cosine's order, which the dot product and the Euclidean distance also give on unit vectors."""
    similarity = model_settings.get("similarity_fn_name") or "cosine"
    if similarity != "cosine" and not (is_normalized and similarity in ("dot", "euclidean")):
        raise ValueError(f"similarity_fn_name={similarity!r} orders its embeddings differently from the cosine")
