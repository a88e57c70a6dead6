"""Converts an encoder to int8 graphs. It runs in a child process, once per checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import nn

from sightrank._util.openvino import ov
from sightrank.encoders.modules import EncoderModules, VisionModule, load_modules
from sightrank.encoders.openvino_engine import (
    EMBEDDING_TABLE_FILE_NAME,
    SPEC_FILE_NAME,
    TEXT_GRAPH_FILE_NAME,
    TOKENIZER_FILE_NAME,
    VISION_GRAPH_FILE_NAME,
    VISION_PROPERTIES,
    build_text_graph_inputs,
)
from sightrank.encoders.probe import Probe, verify_encoder, verify_int8_outputs
from sightrank.encoders.spec import EncoderSpec, Role
from sightrank.runtime.checkpoint import find_checkpoint
from sightrank.runtime.compilation import run_exporter_main
from sightrank.runtime.export import quantize_linear_layers, write_graph

_EXAMPLE_TOKEN_COUNT = 160  # longer than a sliding window, whose mask would otherwise be omitted from the graph


@torch.no_grad()
def export(source: str, name: str, role_name: str, verify: str, destination: str, weight_levels: int) -> None:
    """Write the files of a compiled encoder. The string arguments come from the command line.

    Args:
        source: The checkpoint's directory.
        name: The model's name in error messages.
        role_name: The encoder's role.
        verify: "True" to run the probe on the model and on its graphs, or "False".
        destination: The output directory.
        weight_levels: The largest magnitude of a quantized weight.

    Raises:
        ModelError: The model can't be loaded, or fails the probe.
    """
    checkpoint = replace(find_checkpoint(source), name=name)
    role = cast(Role, role_name)
    output_directory = Path(destination)
    probe = verify_encoder(checkpoint, role) if verify == "True" else None

    modules = load_modules(checkpoint, role, "stored")
    modules.spec.save(output_directory / SPEC_FILE_NAME)
    modules.tokenizer.save(str(output_directory / TOKENIZER_FILE_NAME), pretty=False)
    modules.embedding_table.half().numpy().tofile(output_directory / EMBEDDING_TABLE_FILE_NAME)
    modules.embedding_table.data = modules.embedding_table.data[:1]  # the graph takes token embeddings as its input

    _write_text_graph(output_directory, modules, weight_levels)
    if modules.vision_module:
        _write_vision_graph(output_directory, modules.vision_module, modules.spec.image_size, weight_levels)
    if probe:
        _verify_graphs(output_directory, modules.spec, probe, role)


def _write_text_graph(output_directory: Path, modules: EncoderModules, weight_levels: int) -> None:
    spec = modules.spec
    token_count = min(spec.max_tokens, _EXAMPLE_TOKEN_COUNT)
    token_embeddings = torch.zeros(1, token_count, spec.token_embedding_size)
    token_type_ids = torch.zeros(1, token_count, dtype=torch.long)
    attention_mask = torch.ones(1, token_count, dtype=torch.long)
    attention_mask[0, -1] = 0
    example_inputs = [token_embeddings, token_type_ids, attention_mask]

    length = spec.max_tokens if modules.vision_module else -1  # SigLIP's sequences have a fixed length
    input_shapes = [[1, length, spec.token_embedding_size], [1, length], [1, length]]

    _quantize_transformer_layers(modules.text_module, weight_levels)
    path = output_directory / TEXT_GRAPH_FILE_NAME
    write_graph(path, modules.text_module.float(), example_inputs, input_shapes, {})


def _write_vision_graph(output_directory: Path, module: VisionModule, image_size: int, weight_levels: int) -> None:
    shape = [1, image_size, image_size, 3]
    example_image = torch.zeros(shape, dtype=torch.uint8)
    _quantize_transformer_layers(module, weight_levels)
    path = output_directory / VISION_GRAPH_FILE_NAME
    write_graph(path, module.float(), [example_image], [shape], VISION_PROPERTIES)


def _quantize_transformer_layers(module: nn.Module, weight_levels: int) -> None:
    """Leave the heads unquantized: they run once per input, and their error would reach the output directly."""
    layer_lists = [submodule for submodule in module.modules() if isinstance(submodule, nn.ModuleList)]
    for layers in layer_lists:
        quantize_linear_layers(layers, weight_levels, rotate=True)


def _verify_graphs(directory: Path, spec: EncoderSpec, probe: Probe, role: Role) -> None:
    """Run the probe on the graphs: tracing can specialize a branch, and large outliers can break quantization."""
    core = ov.Core()
    flat_table = np.memmap(directory / EMBEDDING_TABLE_FILE_NAME, np.float16, "r")
    embedding_table = flat_table.reshape(-1, spec.token_embedding_size)
    text_graph = core.import_model((directory / TEXT_GRAPH_FILE_NAME).read_bytes(), "CPU", {})
    outputs = []
    for sequence in probe.sequences:
        inputs = build_text_graph_inputs(sequence, embedding_table, spec)
        outputs.append(text_graph(inputs)[0])
    verify_int8_outputs(np.concatenate(outputs), probe.expected_outputs, role)

    if probe.expected_image_embedding is not None:
        vision_graph = core.import_model((directory / VISION_GRAPH_FILE_NAME).read_bytes(), "CPU", VISION_PROPERTIES)
        image_embedding = vision_graph([probe.pixels])[0]
        verify_int8_outputs(image_embedding, probe.expected_image_embedding, role)


if __name__ == "__main__":
    run_exporter_main(export)
