"""Writes a default encoder's compiled files. It runs in a child process, once per checkpoint."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from sightrank.encoders import partial_tokenizer
from sightrank.encoders.config import MAX_TOKENS, EncoderConfig, read_encoder_config, read_json
from sightrank.encoders.native.layers import Int8Layers
from sightrank.encoders.native.siglip import build_siglip_text_graph, build_siglip_vision_graph
from sightrank.encoders.native.text_models import build_modernbert_graph, build_roberta_classifier_graph
from sightrank.encoders.native.weights import Weights, open_weights
from sightrank.encoders.openvino_engine import (
    EMBEDDING_TABLE_FILE_NAME,
    SPEC_FILE_NAME,
    TEXT_GRAPH_FILE_NAME,
    TOKENIZER_FILE_NAME,
    VISION_GRAPH_FILE_NAME,
    VISION_PROPERTIES,
)
from sightrank.encoders.spec import EncoderSpec, Role
from sightrank.runtime.checkpoint import find_checkpoint
from sightrank.runtime.compilation import compile_graph, run_exporter_main, should_use_convolutions

_EMBEDDING_TABLE_NAMES: dict[Role, str] = {
    "text": "embeddings.tok_embeddings.weight",
    "cross": "roberta.embeddings.word_embeddings.weight",
    "picture": "text_model.embeddings.token_embedding.weight",
}
_TABLE_SLICE_ROWS = 8192
_MASK_TOKEN = "<mask>"  # transformers makes it special, although SigLIP 2's tokenizer.json doesn't


def export(source: str, role_name: str, destination: str, weight_levels: int) -> None:
    """Write the files that `encoders.export` would, and a vocabulary for `PartialTokenizer`.

    Args:
        source: The directory of a checkpoint for which `has_native_graph` holds.
        role_name: The encoder's role.
        destination: The output directory.
        weight_levels: The largest magnitude of a quantized weight.
    """
    checkpoint = find_checkpoint(source)
    role = cast(Role, role_name)
    output_directory = Path(destination)
    weights = open_weights(checkpoint.directory)
    model_config = read_json(checkpoint.directory / "config.json")
    layers = Int8Layers(weight_levels, should_use_convolutions())

    pad_token_id = _write_tokenizer(checkpoint.directory, output_directory)
    _write_embedding_table(weights, _EMBEDDING_TABLE_NAMES[role], output_directory)
    _, embedding_size = weights.get_shape(_EMBEDDING_TABLE_NAMES[role])
    spec = EncoderSpec(MAX_TOKENS, embedding_size, pad_token_id)

    text_graph_path = output_directory / TEXT_GRAPH_FILE_NAME
    if role == "picture":
        processor_settings = read_json(checkpoint.directory / "preprocessor_config.json")
        spec = _add_siglip_settings(spec, weights, processor_settings)
        compile_graph(build_siglip_text_graph(weights, model_config, layers), text_graph_path, {})
        vision_graph = build_siglip_vision_graph(weights, model_config, layers, spec.image_size, processor_settings)
        compile_graph(vision_graph, output_directory / VISION_GRAPH_FILE_NAME, VISION_PROPERTIES)
    else:
        spec = _add_text_settings(spec, read_encoder_config(checkpoint, role))
        build_graph = build_modernbert_graph if role == "text" else build_roberta_classifier_graph
        compile_graph(build_graph(weights, model_config, layers, spec.max_tokens), text_graph_path, {})
    spec.save(output_directory / SPEC_FILE_NAME)


def _write_tokenizer(checkpoint_directory: Path, output_directory: Path) -> int:
    """Write the tokenizer's files, and return the id of its padding token."""
    definition = read_json(checkpoint_directory / "tokenizer.json")
    added_tokens = {token["content"]: token for token in definition["added_tokens"]}
    if _MASK_TOKEN in added_tokens:
        added_tokens[_MASK_TOKEN]["special"] = True

    serialized_definition = json.dumps(definition, ensure_ascii=False, separators=(",", ":"))
    (output_directory / TOKENIZER_FILE_NAME).write_bytes(serialized_definition.encode())
    partial_tokenizer.write_vocabulary(definition, output_directory)
    pad_token = read_json(checkpoint_directory / "tokenizer_config.json")["pad_token"]
    return int(added_tokens[pad_token]["id"])


def _write_embedding_table(weights: Weights, name: str, output_directory: Path) -> None:
    row_count, _ = weights.get_shape(name)
    with (output_directory / EMBEDDING_TABLE_FILE_NAME).open("wb") as file:
        for start in range(0, row_count, _TABLE_SLICE_ROWS):
            rows = weights.read_tensor(name, slice(start, start + _TABLE_SLICE_ROWS))
            file.write(rows.astype(np.float16).data)


def _add_text_settings(spec: EncoderSpec, config: EncoderConfig) -> EncoderSpec:
    max_tokens = min(spec.max_tokens, config.max_seq_length or spec.max_tokens)
    return replace(
        spec, max_tokens=max_tokens, query_prompt=config.query_prompt, document_prompt=config.document_prompt
    )


def _add_siglip_settings(spec: EncoderSpec, weights: Weights, processor_settings: dict[str, Any]) -> EncoderSpec:
    position_count, _ = weights.get_shape("text_model.embeddings.position_embedding.weight")
    return replace(
        spec,
        max_tokens=position_count,
        image_size=processor_settings["size"]["height"],
        resample_filter=processor_settings["resample"],
        logit_scale=np.exp(weights.read_tensor("logit_scale")).item(),
        logit_bias=weights.read_tensor("logit_bias").item(),
    )


if __name__ == "__main__":
    run_exporter_main(export)
