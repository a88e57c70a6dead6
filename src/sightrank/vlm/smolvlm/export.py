"""Converts a checkpoint to int8 OpenVINO graphs. It runs once for each checkpoint, in a separate process."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sightrank.runtime.checkpoint import find_checkpoint
from sightrank.runtime.compilation import run_exporter_main
from sightrank.runtime.export import quantize_linear_layers, write_graph
from sightrank.vlm import lora
from sightrank.vlm.adapter import MANIFEST_FILE_NAME, load_adapter
from sightrank.vlm.loading import load_vlm
from sightrank.vlm.smolvlm.config import SmolVlmConfig
from sightrank.vlm.smolvlm.modules import Int8CacheDecoder, LmHead, VisionEncoder
from sightrank.vlm.smolvlm.openvino_engine import (
    ADAPTER_DECODER_GRAPH,
    CONFIG_FILE_NAME,
    DECODER_GRAPH,
    GRAPH_PROPERTIES,
    LM_HEAD_GRAPH,
    VISION_ENCODER_GRAPH,
)

_DYNAMIC = -1  # a dimension whose size may vary; its size in the example inputs is arbitrary, but must exceed 1


@dataclass(frozen=True)
class _GraphSource:
    """A module to export, with what tracing it requires."""

    name: str
    module: nn.Module
    example_inputs: list[Tensor]
    input_shapes: list[list[int]]


@torch.no_grad()
def export(checkpoint_path: str, output_path: str, weight_levels: int) -> None:
    """Write the graphs and their configuration.

    Args:
        checkpoint_path: The checkpoint's directory.
        output_path: The output directory. If it holds an adapter, only the adapted decoder is exported.
        weight_levels: The largest magnitude of a quantized weight.
    """
    output_directory = Path(output_path)
    # In the stored dtype the weights stay memory-mapped. Only the unquantized ones are then converted to float32.
    processor, model = load_vlm(find_checkpoint(checkpoint_path), "cpu", "stored")
    config = SmolVlmConfig.from_transformers(processor, model.config)

    has_adapter = (output_directory / MANIFEST_FILE_NAME).exists()
    if has_adapter:
        model.model.text_model = lora.merge_adapter(model.model.text_model, load_adapter(output_directory))
        model.model.vision_model.encoder = None
    else:
        quantize_linear_layers(model.model.vision_model.encoder, weight_levels, rotate=False)
    quantize_linear_layers(model.model.text_model.layers, weight_levels, rotate=True)
    for parameter in model.parameters():  # always copied, so that the file can be unmapped
        parameter.data = parameter.data.to(torch.float32, copy=True)

    decoder = Int8CacheDecoder(model.model.text_model)
    if has_adapter:
        sources = [_describe_decoder(ADAPTER_DECODER_GRAPH, decoder, config)]
    else:
        sources = [
            _describe_lm_head(model, config),
            _describe_decoder(DECODER_GRAPH, decoder, config),
            _describe_vision_encoder(model, processor, config),
        ]
    del model

    while sources:
        source = sources.pop(0)  # so that each module is freed once it is written
        graph_path = output_directory / f"{source.name}.blob"
        write_graph(
            graph_path, source.module, source.example_inputs, source.input_shapes, GRAPH_PROPERTIES[source.name]
        )

    record = {"spec": config.to_dict(), "empty_shape": decoder.empty_cache_shape}
    (output_directory / CONFIG_FILE_NAME).write_text(json.dumps(record))


def _describe_vision_encoder(model: Any, processor: Any, config: SmolVlmConfig) -> _GraphSource:
    tile_shape = [1, config.tile_size, config.tile_size, 3]
    example_tile = torch.zeros(tile_shape, dtype=torch.uint8)
    vision_encoder = VisionEncoder(model, processor.image_processor)
    return _GraphSource(VISION_ENCODER_GRAPH, vision_encoder, [example_tile], [tile_shape])


def _describe_decoder(graph_name: str, decoder: Int8CacheDecoder, config: SmolVlmConfig) -> _GraphSource:
    slot_count, _, head_count, _, head_size = decoder.empty_cache_shape
    token_ids = torch.ones(2, 3, dtype=torch.long)
    image_embeddings = torch.zeros(5, config.hidden_size)
    cache_lengths = torch.arange(2) + 1
    output_indices = torch.arange(2)
    cached_columns = torch.arange(2)
    kv_cache = decoder.pack_vectors(torch.zeros(slot_count, 2, head_count, 4, head_size))

    example_inputs = [token_ids, image_embeddings, cache_lengths, output_indices, cached_columns, *kv_cache]
    input_shapes = [
        [_DYNAMIC, _DYNAMIC],
        [_DYNAMIC, config.hidden_size],
        [_DYNAMIC],
        [_DYNAMIC],
        [_DYNAMIC],
        [slot_count, _DYNAMIC, head_count, _DYNAMIC, head_size],
        [slot_count, _DYNAMIC, head_count, _DYNAMIC, 1],
    ]
    return _GraphSource(graph_name, decoder, example_inputs, input_shapes)


def _describe_lm_head(model: Any, config: SmolVlmConfig) -> _GraphSource:
    hidden_states = torch.zeros(2, config.hidden_size)
    target_ids = torch.ones(2, 3, dtype=torch.long)
    input_shapes = [[_DYNAMIC, config.hidden_size], [_DYNAMIC, _DYNAMIC]]
    return _GraphSource(LM_HEAD_GRAPH, LmHead(model), [hidden_states, target_ids], input_shapes)


if __name__ == "__main__":
    run_exporter_main(export)
